import socket
from argparse import ArgumentParser
from typing import Any

from django.core.management import BaseCommand, CommandError
from django.utils import timezone

from gpuplan.models import ProcessRole
from gpuplan.operations.heartbeat import live_processes


class Command(BaseCommand):
    help = "Fail unless this machine runs that worker, or the clock. It is a container's health check."
    requires_system_checks = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("part", choices=ProcessRole.values)

    def handle(self, *args: Any, part: str, **options: Any) -> None:
        host = socket.gethostname()
        if not live_processes(timezone.now()).filter(part=part, host=host, is_ready=True).exists():
            raise CommandError(f"No {part} process is ready on {host}.")
