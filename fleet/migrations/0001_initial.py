from decimal import Decimal

import django.core.validators
import django.db.models.deletion
from django.db import migrations, models

import core.money
import core.validators


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("core", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="FleetDefaults",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "own_copy_minutes",
                    models.PositiveIntegerField(
                        default=15,
                        validators=[core.validators.Between(0, 1440)],
                        verbose_name="minutes to copy data to an own site",
                    ),
                ),
                (
                    "cloud_copy_minutes",
                    models.PositiveIntegerField(
                        default=30,
                        validators=[core.validators.Between(0, 1440)],
                        verbose_name="minutes to copy data to a cloud",
                    ),
                ),
                (
                    "gpus_per_rack",
                    models.PositiveIntegerField(
                        default=64,
                        validators=[core.validators.Between(1, 4096)],
                        verbose_name="GPUs in a rack",
                    ),
                ),
                (
                    "gpus_per_node",
                    models.PositiveIntegerField(
                        default=8,
                        validators=[core.validators.Between(1, 4096)],
                        verbose_name="GPUs in a node",
                    ),
                ),
                (
                    "spot_surcharge_percent",
                    core.money.ExactDecimalField(
                        default=Decimal("15"),
                        help_text="An allowance for work that is redone after a spot machine is taken away.",
                        validators=[core.validators.Between(0, 1000)],
                        verbose_name="spot surcharge, %",
                    ),
                ),
            ],
            options={
                "verbose_name": "fleet defaults",
                "verbose_name_plural": "fleet defaults",
            },
        ),
        migrations.CreateModel(
            name="GpuType",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=50, unique=True)),
                (
                    "memory_gb",
                    models.PositiveIntegerField(
                        validators=[core.validators.Between(1, 100000)], verbose_name="memory, GB"
                    ),
                ),
                (
                    "platform",
                    models.CharField(
                        choices=[("cuda", "CUDA"), ("rocm", "ROCm"), ("other", "Other")],
                        default="cuda",
                        max_length=10,
                    ),
                ),
                (
                    "speed",
                    models.FloatField(
                        help_text="Relative to an A100, which is 1.",
                        validators=[core.validators.Between(0.01, 1000)],
                    ),
                ),
            ],
            options={
                "verbose_name": "GPU type",
                "ordering": ["name"],
            },
        ),
        migrations.CreateModel(
            name="Provider",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=100, unique=True)),
                (
                    "slug",
                    models.SlugField(
                        blank=True,
                        help_text="Used in the API and in files.",
                        unique=True,
                        verbose_name="short name",
                    ),
                ),
            ],
            options={
                "ordering": ["name"],
            },
        ),
        migrations.CreateModel(
            name="Pool",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "slug",
                    models.SlugField(
                        blank=True,
                        help_text="Used in the API and in files.",
                        unique=True,
                        verbose_name="short name",
                    ),
                ),
                (
                    "purchase",
                    models.CharField(
                        choices=[("own", "Own"), ("on_demand", "On demand"), ("spot", "Spot")],
                        default="own",
                        max_length=10,
                    ),
                ),
                (
                    "lead_minutes",
                    models.PositiveIntegerField(
                        default=0,
                        help_text="The notice that people need before something starts here.",
                        validators=[core.validators.Between(0, 1440)],
                        verbose_name="lead time, minutes",
                    ),
                ),
                (
                    "staffed_from",
                    models.TimeField(
                        blank=True,
                        help_text="Nothing is started outside staffed hours. Empty means always staffed.",
                        null=True,
                    ),
                ),
                ("staffed_until", models.TimeField(blank=True, null=True)),
                ("staffed_at_weekends", models.BooleanField(default=True)),
                ("retired_at", models.DateTimeField(blank=True, editable=False, null=True)),
                (
                    "gpu_type",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="pools",
                        to="fleet.gputype",
                        verbose_name="GPU type",
                    ),
                ),
            ],
            options={
                "ordering": ["site", "pk"],
            },
        ),
        migrations.CreateModel(
            name="Rack",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "name",
                    models.CharField(blank=True, help_text="Empty numbers it after the pool.", max_length=80),
                ),
                (
                    "num_gpus",
                    models.PositiveIntegerField(
                        blank=True,
                        help_text="Empty takes the fleet default.",
                        validators=[core.validators.Between(1, 4096)],
                        verbose_name="GPUs",
                    ),
                ),
                (
                    "gpus_per_node",
                    models.PositiveIntegerField(
                        blank=True,
                        help_text="Empty takes the fleet default.",
                        validators=[core.validators.Between(1, 4096)],
                        verbose_name="GPUs in a node",
                    ),
                ),
                ("added_at", models.DateTimeField(editable=False)),
                ("retired_at", models.DateTimeField(blank=True, editable=False, null=True)),
                (
                    "pool",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="racks", to="fleet.pool"
                    ),
                ),
            ],
            options={
                "ordering": ["pool", "pk"],
            },
        ),
        migrations.CreateModel(
            name="Outage",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "kind",
                    models.CharField(
                        choices=[("maintenance", "Maintenance"), ("failure", "Failure")],
                        default="maintenance",
                        help_text="A failure interrupts the jobs on these racks. Maintenance lets started jobs finish.",
                        max_length=20,
                    ),
                ),
                (
                    "starts_at",
                    models.DateTimeField(
                        blank=True,
                        help_text="Empty: now.",
                        validators=[core.validators.plausible_time],
                        verbose_name="from",
                    ),
                ),
                (
                    "ends_at",
                    models.DateTimeField(
                        blank=True,
                        help_text="Empty: until it is repaired.",
                        null=True,
                        validators=[core.validators.plausible_time],
                        verbose_name="until",
                    ),
                ),
                ("note", models.CharField(blank=True, max_length=200)),
                (
                    "pool",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="outages", to="fleet.pool"
                    ),
                ),
                (
                    "rack",
                    models.ForeignKey(
                        blank=True,
                        help_text="Empty: the whole pool.",
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="outages",
                        to="fleet.rack",
                    ),
                ),
            ],
            options={
                "ordering": ["-starts_at", "-pk"],
            },
        ),
        migrations.CreateModel(
            name="Node",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=100)),
                ("num_gpus", models.PositiveIntegerField()),
                (
                    "rack",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="nodes", to="fleet.rack"
                    ),
                ),
            ],
            options={
                "ordering": ["pk"],
            },
        ),
        migrations.CreateModel(
            name="Reservation",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "num_gpus",
                    models.PositiveIntegerField(
                        validators=[core.validators.Between(1, 1000000)], verbose_name="GPUs"
                    ),
                ),
                (
                    "starts_at",
                    models.DateTimeField(validators=[core.validators.plausible_time], verbose_name="from"),
                ),
                (
                    "ends_at",
                    models.DateTimeField(validators=[core.validators.plausible_time], verbose_name="until"),
                ),
                ("note", models.CharField(blank=True, max_length=200)),
                (
                    "pool",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="reservations",
                        to="fleet.pool",
                    ),
                ),
                (
                    "team",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="reservations",
                        to="core.team",
                    ),
                ),
            ],
            options={
                "ordering": ["-starts_at", "-pk"],
            },
        ),
        migrations.CreateModel(
            name="Site",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=100, unique=True)),
                (
                    "slug",
                    models.SlugField(
                        blank=True,
                        help_text="Used in the API and in files.",
                        unique=True,
                        verbose_name="short name",
                    ),
                ),
                (
                    "copy_minutes",
                    models.PositiveIntegerField(
                        blank=True,
                        help_text="Empty takes the fleet default.",
                        validators=[core.validators.Between(0, 1440)],
                        verbose_name="minutes to copy data here",
                    ),
                ),
                (
                    "copy_price_per_gb",
                    core.money.ExactDecimalField(
                        default=Decimal("0"),
                        validators=[core.validators.Between(0, 1000)],
                        verbose_name="price to copy a GB here",
                    ),
                ),
                (
                    "provider",
                    models.ForeignKey(
                        blank=True,
                        help_text="Leave it empty for a data centre of your own.",
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="sites",
                        to="fleet.provider",
                    ),
                ),
            ],
            options={
                "ordering": ["pk"],
            },
        ),
        migrations.CreateModel(
            name="Quote",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "purchase",
                    models.CharField(
                        choices=[("on_demand", "On demand"), ("spot", "Spot")],
                        default="on_demand",
                        max_length=10,
                    ),
                ),
                (
                    "price_per_gpu_hour",
                    core.money.ExactDecimalField(
                        validators=[core.validators.Between(0, 10000000)], verbose_name="price per GPU hour"
                    ),
                ),
                (
                    "currency",
                    models.CharField(
                        blank=True,
                        max_length=3,
                        validators=[
                            django.core.validators.RegexValidator(
                                "\\A[A-Z]{3}\\Z", "Use a three-letter code in capitals, such as EUR or USD."
                            )
                        ],
                    ),
                ),
                (
                    "surcharge_percent",
                    core.money.ExactDecimalField(
                        blank=True,
                        help_text="For spot only: an allowance for reruns. Empty takes the fleet default.",
                        validators=[core.validators.Between(0, 1000)],
                        verbose_name="spot surcharge, %",
                    ),
                ),
                (
                    "instance_gpus",
                    models.PositiveIntegerField(
                        default=1,
                        help_text="A job pays for whole instances.",
                        validators=[core.validators.Between(1, 4096)],
                        verbose_name="GPUs in an instance",
                    ),
                ),
                (
                    "max_gpus",
                    models.PositiveIntegerField(
                        blank=True,
                        help_text="Empty: no limit.",
                        null=True,
                        validators=[core.validators.Between(0, 1000000)],
                        verbose_name="most GPUs at once",
                    ),
                ),
                (
                    "valid_from",
                    models.DateTimeField(
                        blank=True, help_text="Empty: from now.", validators=[core.validators.plausible_time]
                    ),
                ),
                (
                    "valid_until",
                    models.DateTimeField(
                        blank=True,
                        help_text="Empty: until a newer quote takes over.",
                        null=True,
                        validators=[core.validators.plausible_time],
                    ),
                ),
                ("is_used", models.BooleanField(default=False, editable=False)),
                (
                    "gpu_type",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="quotes",
                        to="fleet.gputype",
                        verbose_name="GPU type",
                    ),
                ),
                (
                    "site",
                    models.ForeignKey(
                        help_text="A provider's region.",
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="quotes",
                        to="fleet.site",
                    ),
                ),
            ],
            options={
                "ordering": ["-valid_from", "-pk"],
            },
        ),
        migrations.AddField(
            model_name="pool",
            name="site",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="pools", to="fleet.site"
            ),
        ),
        migrations.AddConstraint(
            model_name="rack",
            constraint=models.UniqueConstraint(
                condition=models.Q(("retired_at", None)), fields=("pool", "name"), name="one_rack"
            ),
        ),
        migrations.AddConstraint(
            model_name="pool",
            constraint=models.UniqueConstraint(
                condition=models.Q(("retired_at", None)),
                fields=("site", "gpu_type", "purchase"),
                name="one_pool",
            ),
        ),
    ]
