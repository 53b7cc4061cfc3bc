"""The environment and the folders, on which the other settings build."""

from pathlib import Path

import environ

from gpuplan import home

env = environ.Env()

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries templates and static files inside the package; a checkout has them beside it.
ASSETS = PACKAGE if (PACKAGE / "templates").is_dir() else PACKAGE.parent

DATA_FOLDER = home.data_folder()
home.create(DATA_FOLDER)
DEMO = env.bool("GPUPLAN_DEMO", default=False) and (DATA_FOLDER / home.DEMO_MARKER).exists()
