"""The `gpuplan` command."""

import argparse
import gc
import os
import sys
from pathlib import Path

from gpuplan import __version__, client

USER_COMMANDS = {"changepassword", "createadmin", "createsuperuser", "token"}
# These act on stored data, so they first bring the embedded database up to date.
NEED_DATABASE = USER_COMMANDS | {"capacity", "dumpdata", "import", "replay", "shell"}

USAGE = """usage: gpuplan COMMAND [options]

With a server, from anywhere:
  login ADDRESS                keep the server's address and your token
  submit FILE | -- COMMAND     submit an sbatch script, a YAML file or a command
  jobs [--mine]                list jobs
  why ID                       say why a job waits, and what would help
  logs ID [--follow]           print a job's log
  cancel ID                    cancel a job

On the server:
  serve [--demo] [--port N]    run the dashboard, its workers and its clock
  createadmin NAME             make an admin
  changepassword NAME          set a user's password
  token USER [--days N]        print a new API token; also --list and --revoke ID
  import KIND FILE             import fleet, jobs, quotes, rates or an invoice
  replay LOG [--gpus N]        show what gpuplan would have saved on a job log
  capacity LOG --buy T=PRICE   find what to buy, commit to or rent
  backup FILE                  write all data to one file, also while it runs
  restore FILE [--replace]     read it back, into SQLite or PostgreSQL
  migrate                      bring a PostgreSQL database up to date
  alive PART                   fail unless this machine runs that worker, or the clock
  solve SCENARIO --out PLAN    plan a scenario file, without a database

`gpuplan COMMAND --help` explains one. `gpuplan help` lists Django's own commands too."""


def main() -> None:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help"):
        print(USAGE)
    elif command in ("version", "--version"):
        print(f"gpuplan {__version__}")
    elif command in client.COMMANDS:
        from gpuplan.client.main import run

        sys.exit(run(command, arguments))
    elif command == "solve":
        sys.exit(_solve(arguments))
    else:
        _manage(command, arguments)


def _solve(arguments: list[str]) -> int:
    from planner.engine import cli

    parser = argparse.ArgumentParser(prog="gpuplan solve", description="Plan a scenario file.")
    cli.add_arguments(parser)
    return cli.run(parser.parse_args(arguments))


def _manage(command: str, arguments: list[str]) -> None:
    import django
    from django.core.exceptions import ImproperlyConfigured
    from django.core.management import execute_from_command_line
    from django.db import OperationalError

    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "gpuplan.settings")
    gc.set_threshold(50_000, 20, 50)  # Replays and imports make many objects, and few cycles.
    try:
        if command in ("serve", "token", "import", "replay", "capacity", "backup") and "--demo" in arguments:
            _switch_to_demo()
        django.setup()
        if command in NEED_DATABASE and not (command == "replay" and _names_workload(arguments)):
            from gpuplan.database import migrate_embedded

            migrate_embedded()
        execute_from_command_line(["gpuplan", command, *arguments])
    except (ImproperlyConfigured, OSError) as error:
        sys.exit(f"gpuplan: {error}")
    except OperationalError as error:
        sys.exit(f"gpuplan: the database cannot be used: {error}")


def _names_workload(arguments: list[str]) -> bool:
    """A workload brings its own fleet and is played at the shipped rules, so it needs no database."""
    from planner.simulation.replay.workload_file import is_workload

    return any(each.startswith("--runs") or is_workload(Path(each)) for each in arguments)


def _switch_to_demo() -> None:
    from gpuplan import home

    os.environ["GPUPLAN_HOME"] = str(home.demo_folder())
    os.environ["DJANGO_SETTINGS_MODULE"] = "gpuplan.demo.settings"
    for real_service in ("DATABASE_URL", "CELERY_BROKER_URL", "EMAIL_URL", "GPUPLAN_OIDC_ISSUER"):
        os.environ.pop(real_service, None)
