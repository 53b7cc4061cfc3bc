from django.urls import converters, register_converter


class IdConverter(converters.IntConverter):
    """A row's id: short enough for every database's integers."""

    regex = "[0-9]{1,18}"


register_converter(IdConverter, "id")
