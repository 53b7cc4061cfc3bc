from importlib import import_module

from django.apps import AppConfig
from django.urls import converters, register_converter


class IdConverter(converters.IntConverter):
    """A row's id: short enough for every database's integers."""

    regex = "[0-9]{1,18}"


class CoreConfig(AppConfig):
    name = "core"

    def ready(self) -> None:
        register_converter(IdConverter, "id")
        import_module("core.auth.receivers")
