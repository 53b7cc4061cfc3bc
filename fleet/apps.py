from importlib import import_module

from django.apps import AppConfig


class FleetConfig(AppConfig):
    name = "fleet"

    def ready(self) -> None:
        import_module("fleet.receivers")
        from core.imports.importers import register
        from fleet.importers import hardware, quotes, rates

        register(quotes.QuoteImporter, rates.RateImporter, hardware.FleetImporter)
