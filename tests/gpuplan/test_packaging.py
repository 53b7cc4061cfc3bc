"""What is shipped: the wheel, an install from git, and the files for Docker."""

import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest
import yaml
from django.core.management import CommandError, call_command, get_commands, load_command_class
from django.utils import timezone
from numba.core.caching import UserProvidedCacheLocator

from benchmarks.live import OPENER, serving
from core.leases import LEASE
from gpuplan import processes
from gpuplan.models import Process
from gpuplan.operations.heartbeat import record_process
from planner.engine.jit import cache_folder

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]


def run(*command):
    subprocess.run(command, check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Its files by name. It is built from the sdist."""
    run(
        sys.executable,
        "-m",
        "build",
        "--no-isolation",
        "--outdir",
        folder := tmp_path_factory.mktemp("dist"),
        ROOT,
    )
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as zipped:
        return {name: zipped.read(name) for name in zipped.namelist()}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """site-packages after an install from git. It borrows our dependencies, but not the checkout."""
    folder = tmp_path_factory.mktemp("installed")
    run("git", "init", "--quiet", "--bare", repository := folder / "gpuplan.git")
    git = ("git", "-C", ROOT, f"--git-dir={repository}", "--work-tree=.")
    run(*git, "add", "--all")
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    run(*git, *author, "commit", "--quiet", "--no-verify", "--message", "The checkout as it is now")
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    (packages,) = folder.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile")
    run(folder / "venv/bin/python", "-I", "-m", "pip", "install", *offline, f"git+{repository.as_uri()}")
    return packages


def lend_compiled_kernels(packages):
    """Numba knows machine code by its source's folder and time. Compiling takes over a minute."""
    ours, theirs = (root / "planner" / "engine" for root in (ROOT, packages))
    for source in (ours / "kernels").glob("*.py"):
        shutil.copystat(source, theirs / "kernels" / source.name)
    old, new = (
        UserProvidedCacheLocator.get_suitable_cache_subpath(each / "kernels/x.py") for each in (ours, theirs)
    )
    if (compiled := cache_folder() / old).exists():
        shutil.copytree(compiled, theirs / "__pycache__" / cache_folder().name / new)


def test_the_wheel_and_an_install_from_git_hold_the_same_files(wheel, installed):
    paths = (path for name in PACKAGES for path in (installed / name).rglob("*") if path.is_file())
    from_git = {
        path.relative_to(installed).as_posix(): path.read_bytes()
        for path in paths
        if "__pycache__" not in path.parts
    }
    assert from_git == {name: content for name, content in wheel.items() if ".dist-info/" not in name}
    assert {"gpuplan/templates/base.html", "core/migrations/0001_initial.py"} <= set(from_git)


def test_the_wheel_states_its_licence_and_those_of_what_it_vendors(wheel):
    about = {
        name.partition(".dist-info/")[2]: content.decode()
        for name, content in wheel.items()
        if ".dist-info/" in name
    }
    assert "License-Expression: Apache-2.0" in about["METADATA"]
    assert "Apache License" in about["licenses/LICENSE"]
    vendored = {f"static/vendor/{path.name}" for path in (ROOT / "static/vendor").iterdir() if path.is_dir()}
    assert vendored == set(re.findall(r"^static/\S+", about["licenses/NOTICE"], re.MULTILINE))
    assert {f"licenses/{folder}/LICENSE" for folder in vendored} <= set(about)


def test_the_demo_runs_from_an_install_outside_the_checkout(installed, tmp_path):
    lend_compiled_kernels(installed)
    with serving(tmp_path, "--demo", command=[installed.parents[2] / "bin/gpuplan"], PYTHONPATH="") as server:
        source = server.run("shell", "-v0", "-c", "import planner; print(planner.__file__)")
        assert source.startswith(str(installed))
        assert server.settled_plan()["jobs_placed"] > 0
        for path in (
            "healthz",
            "readyz",
            "sign-in/",
            "static/js/app.js",
            "static/vendor/tabler/tabler.min.css",
        ):
            assert OPENER.open(f"{server.address}/{path}").status == 200


def test_dockers_context_holds_all_that_the_wheel_is_built_from():
    let_in = set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assets = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    licences = {pattern.split("/")[0] for pattern in PROJECT["project"]["license-files"]}
    assert let_in == {
        *PACKAGES,
        *assets,
        *licences,
        PROJECT["project"]["readme"],
        "pyproject.toml",
        "constraints.txt",
    }
    extras = re.search(r"ARG EXTRAS=(\S+)", (ROOT / "Dockerfile").read_text())[1].split(",")
    assert set(extras) == set(PROJECT["project"]["optional-dependencies"]) - {"dev"}


def parsed(name, *arguments):
    return load_command_class(get_commands()[name], name).create_parser("gpuplan", name).parse_args(arguments)


def test_compose_runs_every_part_with_commands_and_settings_that_exist():
    text = (ROOT / "compose.yaml").read_text()
    services = yaml.safe_load(re.sub(r"\$\{\w+:-(.*?)\}", r"\1", text))["services"]
    ours = {name: each for name, each in services.items() if "build" in each}
    parsed(*ours.pop("migrate")["command"])
    assert {name: parsed(*each["command"]).only for name, each in ours.items()} == {
        part: [part] for part in processes.PARTS
    }
    del ours[processes.WEB]
    assert all(parsed(*each["healthcheck"]["test"][2:]).part == name for name, each in ours.items())

    source = "".join(
        path.read_text() for path in (*ROOT.glob("gpuplan/settings/*.py"), ROOT / "gpuplan/home.py")
    )
    named = re.findall(r"GPUPLAN_\w+|\w+_URL", text + (ROOT / "Dockerfile").read_text())
    assert [name for name in named if f'"{name}"' not in source] == []
    assert set(re.findall(r"\$\{\w+_PASSWORD(..)", text)) == {":?"}  # Required, with no default.


def test_a_container_is_healthy_only_while_its_own_worker_is(db, clock):
    def is_alive():
        try:
            call_command("alive", "solve")
        except CommandError:
            return False
        return True

    record_process(["solve"], 1, is_ready=True, now=timezone.now())
    Process.objects.update(host=f"not-{socket.gethostname()}")
    record_process(["long"], 2, is_ready=True, now=timezone.now())
    record_process(["solve"], 3, is_ready=False, now=timezone.now())
    assert not is_alive()
    record_process(["solve"], 3, is_ready=True, now=timezone.now())
    assert is_alive()
    clock.shift(LEASE)
    assert not is_alive()
