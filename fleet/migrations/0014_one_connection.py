from collections import Counter
from typing import Any

from django.core.management.color import no_style
from django.core.validators import RegexValidator
from django.db import migrations, models


def join_clusters_and_backends(apps: Any, schema_editor: Any) -> None:
    """Pairs that share the most pools come first. A back end without pools goes by its name."""
    clusters = list(
        apps.get_model("fleet", "Cluster").objects.order_by("pk").values("pk", "name", "kind", "site")
    )
    backends = apps.get_model("fleet", "Backend").objects
    pairs = []
    for backend in backends.all():
        sites = Counter(backend.pools.filter(retired_at=None).values_list("site", flat=True))
        for cluster in clusters:
            is_same = cluster["site"] in sites if sites else cluster["name"] == backend.name
            if is_same and cluster["kind"] == backend.kind:
                pairs.append((-sites[cluster["site"]], backend.pk, cluster["pk"]))
    for _, backend_id, cluster_id in sorted(pairs):
        if not backends.filter(cluster=cluster_id).exists():
            backends.filter(pk=backend_id, cluster=None).update(cluster=cluster_id)


def merge_mappings(apps: Any, schema_editor: Any) -> None:
    """Equal mappings become one. Where they disagree, each keeps the one use that it had."""
    model = apps.get_model("fleet", "TeamMapping")
    slugs = dict(apps.get_model("core", "Team").objects.values_list("slug", "pk"))
    accounts = {(each.cluster_id, each.name): each for each in model.objects.all()}
    tenancies = list(apps.get_model("fleet", "Tenancy").objects.select_related("backend").order_by("pk"))
    sharers = Counter((each.backend.cluster_id, each.name) for each in tenancies)
    taken = {each.pk for each in accounts.values()}
    last = max([0, *taken, *(each.pk for each in tenancies)])
    for old in tenancies:
        cluster_id, name = key = (old.backend.cluster_id, old.name)
        new = accounts.get(key)
        if new is None or new.team_id != old.team_id:
            is_free = new is None and sharers[key] == 1 and slugs.get(name, old.team_id) == old.team_id
            pk = (last := last + 1) if old.pk in taken else old.pk
            new = model(
                pk=pk, cluster_id=cluster_id if name and is_free else None, name=name, team_id=old.team_id
            )
        new.backend_id, new.unix_user, new.instance_profile = (
            old.backend_id,
            old.unix_user,
            old.instance_profile,
        )
        new.save()
    database = schema_editor.connection
    if database.vendor == "postgresql":
        for statement in database.ops.sequence_reset_sql(no_style(), [model]) if tenancies else ():
            schema_editor.execute(statement)
        database.check_constraints()  # It alters no table whose rows have checks pending.


class Migration(migrations.Migration):
    dependencies = [("fleet", "0013_stored_servers_keep_large_jobs")]

    operations = [
        migrations.AlterModelOptions("backend", {"ordering": ["name"], "verbose_name": "connection"}),
        migrations.AlterModelOptions("cluster", {"ordering": ["name"], "verbose_name": "connection"}),
        migrations.AddField(
            "backend",
            "cluster",
            models.OneToOneField(
                blank=True,
                editable=False,
                help_text="How the same connection observes.",
                null=True,
                on_delete=models.SET_NULL,
                related_name="backend",
                to="fleet.cluster",
            ),
        ),
        migrations.AddField(
            "backend",
            "is_enabled",
            models.BooleanField(
                default=True,
                help_text="Switched off, it keeps its settings, and follows the jobs that it has launched.",
                verbose_name="launch jobs",
            ),
        ),
        migrations.AlterModelTable("account", "fleet_account"),
        migrations.RenameModel("Account", "TeamMapping"),
        migrations.AlterModelOptions("teammapping", {"ordering": ["team", "name", "pk"]}),
        migrations.AlterField(
            "tenancy",
            "backend",
            models.ForeignKey(
                on_delete=models.CASCADE, related_name="+", to="fleet.backend", verbose_name="back end"
            ),
        ),
        migrations.AlterField(
            "teammapping",
            "cluster",
            models.ForeignKey(
                blank=True, null=True, on_delete=models.CASCADE, related_name="accounts", to="fleet.cluster"
            ),
        ),
        migrations.AlterField(
            "teammapping",
            "name",
            models.CharField(
                blank=True,
                help_text="The team's Slurm account, or its Kubernetes namespace.",
                max_length=100,
                verbose_name="account or namespace",
            ),
        ),
        migrations.AddField(
            "teammapping",
            "backend",
            models.ForeignKey(
                blank=True, null=True, on_delete=models.CASCADE, related_name="tenancies", to="fleet.backend"
            ),
        ),
        migrations.AddField(
            "teammapping",
            "unix_user",
            models.CharField(
                blank=True,
                help_text="Slurm: the team's own user, as whom its jobs run.",
                max_length=32,
                validators=[
                    RegexValidator(r"\A[A-Za-z_][A-Za-z0-9_.-]*\Z", "This is not the name of a Unix user.")
                ],
                verbose_name="Unix user",
            ),
        ),
        migrations.AddField(
            "teammapping",
            "instance_profile",
            models.CharField(
                blank=True,
                help_text="EC2: the name of the team's own IAM instance profile.",
                max_length=128,
                validators=[
                    RegexValidator(r"\A[A-Za-z0-9_+=,.@-]+\Z", "Give the profile's name, not its ARN.")
                ],
            ),
        ),
        migrations.RunPython(join_clusters_and_backends),
        migrations.RunPython(merge_mappings),
        migrations.DeleteModel("Tenancy"),
        migrations.AddConstraint(
            "teammapping",
            models.UniqueConstraint(
                fields=("backend", "team"),
                name="one_tenancy",
                violation_error_message="This team is mapped there already.",
            ),
        ),
        migrations.CreateModel(
            "Account",
            fields=[],
            options={"verbose_name": "team mapping", "ordering": ["cluster", "name"], "proxy": True},
            bases=("fleet.teammapping",),
        ),
        migrations.CreateModel(
            "Tenancy",
            fields=[],
            options={"verbose_name": "team mapping", "ordering": ["backend", "team"], "proxy": True},
            bases=("fleet.teammapping",),
        ),
    ]
