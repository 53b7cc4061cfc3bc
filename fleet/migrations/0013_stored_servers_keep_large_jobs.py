from typing import Any

from django.db import migrations


def keep_servers_usable(apps: Any, schema_editor: Any) -> None:
    """Plans have put jobs of any size on these quotes, so no default may take them away."""
    apps.get_model("fleet", "Quote").objects.filter(instance_gpus__gte=8).update(interconnect=True)


class Migration(migrations.Migration):
    dependencies = [("fleet", "0012_regions_bandwidth_and_interconnect")]

    operations = [migrations.RunPython(keep_servers_usable, migrations.RunPython.noop)]
