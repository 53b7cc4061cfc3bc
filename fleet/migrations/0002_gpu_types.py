from typing import Any

from django.db import migrations

# Memory in GB, platform, and speed relative to an A100. The speeds are assumptions.
GPU_TYPES = {
    "A100": (80, "cuda", 1.0),
    "H100": (80, "cuda", 2.0),
    "H200": (141, "cuda", 2.4),
    "B200": (180, "cuda", 4.0),
    "MI250X": (128, "rocm", 0.9),
    "MI300X": (192, "rocm", 2.2),
}


def add_gpu_types(apps: Any, schema_editor: Any) -> None:
    for name, (memory_gb, platform, speed) in GPU_TYPES.items():
        apps.get_model("fleet", "GpuType").objects.create(
            name=name, memory_gb=memory_gb, platform=platform, speed=speed
        )


class Migration(migrations.Migration):
    dependencies = [("fleet", "0001_initial")]
    operations = [migrations.RunPython(add_gpu_types, migrations.RunPython.noop)]
