import math
import signal
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.core.management import BaseCommand, CommandError
from django.db import DatabaseError
from django.utils import timezone

from gpuplan.backups.archive import BackupError
from gpuplan.backups.writing import back_up


class Command(BaseCommand):
    help = "Write the database and the data folder's files to one file. gpuplan may keep running."
    requires_system_checks = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", type=Path, help="an earlier backup of this name is replaced")
        parser.add_argument("--demo", action="store_true", help="use the demo's data folder")

    def handle(self, *args: Any, file: Path, **options: Any) -> None:
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the draft is removed.
        try:
            manifest = back_up(file, now=timezone.now())
        except BackupError as error:
            raise CommandError(error) from None
        except DatabaseError as error:
            raise CommandError(f"No backup was made, since the database cannot be read: {error}") from None
        except KeyboardInterrupt:
            raise CommandError("No backup was made: it was interrupted.") from None
        finally:
            signal.signal(signal.SIGTERM, before)
        kilobytes = math.ceil(file.stat().st_size / 1000)
        self.stdout.write(f"{file} holds {manifest.contents} in {kilobytes:,} kB.")
