from importlib import import_module

from django.apps import AppConfig


class PlannerConfig(AppConfig):
    name = "planner"

    def ready(self) -> None:
        import_module("planner.receivers")
        import_module("planner.removals")
        from core.imports.importers import register
        from planner.clusters.history_importer import HistoryImporter
        from planner.jobs.importer import JobImporter
        from planner.usage.importer import MetricImporter

        register(JobImporter, MetricImporter, HistoryImporter)
