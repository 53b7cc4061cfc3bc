"""The GPUs that a replay compares with going on renting."""

from decimal import Decimal

from core.imports.errors import Unreadable
from fleet.models import GpuType
from fleet.snapshot import SiteSnapshot
from planner.scheduling.added_gpus import AddedGpus, GpuModel, new_site
from planner.simulation.additions import gpu_model, site_in
from planner.simulation.replay.assumptions import ReplayConfig
from planner.simulation.replay.fleets import CLOUD_COPY_MINUTES, SimulatedFleet, size_of


def options_of(simulated: SimulatedFleet, config: ReplayConfig) -> dict[str, AddedGpus]:
    """`buy` and `commit`, if asked for. Only a type or a site that is named needs the database."""
    largest_first = sorted(simulated.own_pools, key=size_of, reverse=True)
    assumed, options = config.assumptions, {}

    def model_of(name: str) -> GpuModel:
        return gpu_model(gpu_type_named(name)) if name else GpuModel.of(largest_first[0])

    def site_of(name: str, default: SiteSnapshot) -> SiteSnapshot:
        try:
            return site_in(simulated.empty.fleet, name, is_bought=default.is_own) if name else default
        except ValueError as error:
            raise Unreadable(str(error)) from None

    if config.buy:
        model = model_of(config.buy_type)
        alike = next((pool for pool in largest_first if pool.gpu_type == model.name), largest_first[0])
        site = site_of(config.buy_site, alike.site)
        options["buy"] = AddedGpus(config.buy, model, site, Decimal(str(assumed.own_price)))
    if config.commit:
        site = site_of(config.commit_site, new_site("Committed", CLOUD_COPY_MINUTES, is_own=False))
        price = Decimal(str(assumed.committed_price))
        options["commit"] = AddedGpus(config.commit, model_of(config.commit_type), site, price)
    return options


def gpu_type_named(name: str) -> GpuType:
    if gpu_type := GpuType.objects.filter(name=name).first():
        return gpu_type
    raise Unreadable(f"The GPU type {name} has been renamed or deleted.")
