from importlib import import_module

from django.apps import AppConfig


class BillingConfig(AppConfig):
    name = "billing"

    def ready(self) -> None:
        import_module("billing.receivers")
        from billing.importer import InvoiceImporter
        from core.intake.importers import register

        register(InvoiceImporter)
