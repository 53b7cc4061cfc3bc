from typing import Any

from django.core.management.base import BaseCommand, CommandParser
from django.utils import timezone

from core.side_processes import end_with_worker
from planner.simulation_kinds import SIMULATION_KINDS


class Command(BaseCommand):
    help = "Answer the simulations of one kind that wait. The long worker starts this when it is needed."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("kind", choices=SIMULATION_KINDS)

    def handle(self, *_: Any, kind: str, **options: Any) -> None:
        end_with_worker()
        while SIMULATION_KINDS[kind].answer_next(timezone.now):
            pass
