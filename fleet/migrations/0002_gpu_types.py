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

# A name in files, the GPU type that it means, and for an instance type its GPUs.
ALIASES = [
    ("NVIDIA H100 80GB HBM3", "H100", None),
    ("A100-80GB", "A100", None),
    ("A100 PCIe 80GB", "A100", None),
    ("A100 PCIe 40GB", "A100 40GB", None),
    ("nvidia-tesla-a100", "A100 40GB", None),
    ("H100-MEGA", "H100", None),
    ("V100M16", "V100 16GB", None),
    ("V100M32", "V100 32GB", None),
    *((f"g3.{size}xlarge", "M60 8GB", gpus) for size, gpus in {4: 1, 8: 2, 16: 4}.items()),
    *((f"Standard_NC{24 * gpus}ads_A100_v4", "A100", gpus) for gpus in (1, 2, 4)),
    ("Standard_ND96asr_v4", "A100 40GB", 8),
    ("Standard_ND96amsr_A100_v4", "A100", 8),
    ("Standard_ND96isr_H100_v5", "H100", 8),
    ("Standard_ND96isr_H200_v5", "H200", 8),
    ("Standard_ND96isr_MI300X_v5", "MI300X", 8),
    ("p3.2xlarge", "V100 16GB", 1),
    ("p3.8xlarge", "V100 16GB", 4),
    ("p3.16xlarge", "V100 16GB", 8),
    ("p3dn.24xlarge", "V100 32GB", 8),
    ("p4d.24xlarge", "A100 40GB", 8),
    ("p4de.24xlarge", "A100", 8),
    ("p5.4xlarge", "H100", 1),
    ("p5.48xlarge", "H100", 8),
    ("p5e.48xlarge", "H200", 8),
    ("p5en.48xlarge", "H200", 8),
    ("p6-b200.48xlarge", "B200", 8),
    *(
        (f"g4dn.{size}xlarge", "T4 16GB", gpus)
        for size, gpus in {"": 1, 2: 1, 4: 1, 8: 1, 12: 4, 16: 1}.items()
    ),
    ("g4dn.metal", "T4 16GB", 8),
    *(
        (f"{family}.{size}xlarge", name, gpus)
        for family, name in {"g5": "A10G 24GB", "g6": "L4 24GB", "g6e": "L40S 48GB"}.items()
        for size, gpus in {"": 1, 2: 1, 4: 1, 8: 1, 12: 4, 16: 1, 24: 4, 48: 8}.items()
    ),
]


def add_gpu_types(apps: Any, schema_editor: Any) -> None:
    for name, (memory_gb, platform, speed) in GPU_TYPES.items():
        apps.get_model("fleet", "GpuType").objects.create(
            name=name, memory_gb=memory_gb, platform=platform, speed=speed
        )
    for alias, name, gpus in ALIASES:
        apps.get_model("fleet", "GpuAlias").objects.create(alias=alias, gpu_name=name, instance_gpus=gpus)


class Migration(migrations.Migration):
    dependencies = [("fleet", "0001_initial")]
    operations = [migrations.RunPython(add_gpu_types, migrations.RunPython.noop)]
