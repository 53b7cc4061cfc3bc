"""Keeps a populated database as a fixture: `python -m tests.upgrades.make_dump NAME [--commit COMMIT]`.

That commit's code, or this checkout's, makes and fills the database. `gpuplan backup` migrates nothing.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT, DUMPS = HERE.parents[1], HERE / "dumps"
OLDEST = DUMPS / "0.1.0.zip"


def gpuplan(code, variables, *arguments):
    foreign = ("GPUPLAN_", "DJANGO_SETTINGS_MODULE", "DATABASE_URL", "CELERY_BROKER_URL", "EMAIL_URL")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    environment |= variables | {"PYTHONPATH": str(code)}
    subprocess.run([sys.executable, "-m", "gpuplan", *arguments], cwd=code, env=environment, check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("--commit")
    options = parser.parse_args()
    dump = DUMPS / f"{options.name}.zip"
    with tempfile.TemporaryDirectory() as name:
        folder, code = Path(name), ROOT
        if options.commit:
            subprocess.run(
                ["git", "archive", "-o", folder / "code.zip", options.commit], cwd=ROOT, check=True
            )
            with zipfile.ZipFile(folder / "code.zip") as packed:
                packed.extractall(code := folder / "code")
        (home := folder / "home").mkdir()
        (home / "secret-key").write_text("invented")
        variables = {"GPUPLAN_HOME": str(home), "GPUPLAN_ALLOWED_HOSTS": "testserver"}
        amounts = str(DUMPS / f"{options.name}.json")
        script = f"import runpy; runpy.run_path({str(HERE / 'invented.py')!r})['fill']({amounts!r})"
        gpuplan(code, variables, "shell", "--verbosity", "0", "--command", script)
        gpuplan(ROOT, variables, "backup", dump)
    dump.chmod(0o644)


if __name__ == "__main__":
    main()
