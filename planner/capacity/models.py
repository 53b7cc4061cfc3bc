from django.urls import reverse

from planner.simulation.models import Simulation


class CapacityPlan(Simulation):
    """Without a log, its demand is the installation's own past."""

    def __str__(self) -> str:
        return str(self.question.get("name") or f"Capacity plan {self.pk}")

    def get_absolute_url(self) -> str:
        return reverse("capacity-plan", args=[self.pk])

    @property
    def source(self) -> str:
        return self.log_name or "Your own history"
