"""Writes each job as a scenario has it: pinned if it has started, else with its rules and previous place."""

from typing import Any

from core.money import ZERO
from core.slots import DAY, HOUR, SLOT, SLOT_HOURS, Instant, round_up
from core.weekly_windows import openings
from fleet.tariff import Tariff
from planner.scheduling import durations
from planner.scheduling.eligibility import gpus_on, launch_blocker, suits
from planner.scheduling.horizon import Horizon
from planner.scheduling.job_bundles import usual_speed
from planner.scheduling.scenario_pools import Subpool
from planner.scheduling.snapshot import JobSnapshot, Placement, RunSnapshot, Snapshot
from planner.states import Kind

# Moving a start that is this far off costs half the price of moving an imminent one.
HALF_PRICE_HOURS = 12
# A margin for overruns leaves this much, to copy data and to resume.
SPARE_SECONDS = HOUR


def subpool_id(held: Placement | RunSnapshot, snapshot: Snapshot) -> str:
    pool = snapshot.fleet.pools.get(held.pool_id)
    if pool is None:
        return "(removed)"
    return Subpool.holding(pool, held).id if held.slice or held.reservation_id else pool.slug


class JobWriter:
    def __init__(self, snapshot: Snapshot, horizon: Horizon, subpools: list[Subpool]) -> None:
        self.snapshot, self.horizon, self.subpools = snapshot, horizon, subpools
        self.now = horizon.slot_from(snapshot.now)
        self.pools = [subpool.pool for subpool in subpools]
        self.top_speed = max((pool.speed for pool in self.pools), default=1.0)
        self.usual_speed = usual_speed(snapshot)
        self.prices: dict[tuple[str, Instant], dict[int, float]] = {}  # of an A100 hour, by pool
        self.has_reservations = any(subpool.reservation for subpool in subpools)
        self.rented = [pool for pool in self.pools if not pool.is_own]
        self.has_slices = any(subpool.slice_key for subpool in subpools)

    def row(self, job: JobSnapshot) -> dict[str, Any] | None:
        """None for a job that has no part in the horizon."""
        if job.is_waiting and job.release >= self.horizon.end:
            return None
        runs, fleet = self.snapshot.runs_of(job.id), self.snapshot.fleet
        row: dict[str, Any] = {
            "id": str(job.id),
            "team": job.team,
            "kind": str(job.kind),
            "data_sites": [fleet.sites[site].slug for site in durations.data_sites(job, runs, fleet)],
            "release": max(0, self.horizon.slot_from(job.release)),
        }
        placing = self._waiting(job, row["release"]) if job.is_waiting else self._started(job)
        if placing is None:
            return None
        row |= placing | self._goal(job, row["release"])
        if job.checkpointable:
            # Each closing of its window is a pause that the job cannot help.
            pauses = self.snapshot.rules.max_pauses + (len(row.get("only_in", ())) if job.window else 0)
            row |= {"checkpointable": True, "max_pauses": pauses}
        return row

    def _goal(self, job: JobSnapshot, release: int) -> dict[str, Any]:
        now, rules = self.snapshot.now, self.snapshot.rules
        value = job.value
        if job.kind == Kind.EXPERIMENT and job.is_waiting:  # It gains value with each day of waiting.
            value *= 1 + rules.aging_per_day * (max(0, now - job.release) // DAY)
        goal: dict[str, Any] = {"value": value} if value else {}
        if job.deadline is None:
            # From the slot's start, so that a scenario can be built twice.
            waited = (self.horizon.start - job.release) / HOUR
            is_starved = rules.patience_hours and waited >= rules.patience_hours
            if is_starved and job.is_waiting and not job.is_external:
                goal["waited_hours"] = round(waited, 2)
            target = self.horizon.slot_of(self.horizon.midnights[0])
            has_target = job.kind in (Kind.TRAINING, Kind.EXPERIMENT) and release < target
            return goal | ({"target": target} if has_target else {})
        deadline = max(0, self.horizon.slot_of(job.deadline - self._margin(job, job.deadline)))
        if job.throughput is not None:  # The engine takes no block that ends past the horizon.
            deadline = min(deadline, self.horizon.slots)
        goal["deadline" if deadline <= self.horizon.slots else "due"] = deadline
        return goal | {"priority": job.priority} | ({"urgent": True} if job.urgent else {})

    def _margin(self, job: JobSnapshot, deadline: Instant) -> int:
        """Time kept free before the deadline in case the job overruns: at most the slack that it has."""
        if not (self.snapshot.rules.overrun_allowance and job.is_waiting and job.num_gpus):
            return 0
        pace = job.num_gpus * self.usual_speed / HOUR
        whole, left = job.work / pace, durations.work_left(job, self.snapshot.runs_of(job.id)) / pace
        soonest = round_up(max(job.release, self.snapshot.now)) + round_up(int(left)) + SPARE_SECONDS
        return int(max(0, min(deadline - soonest, self.snapshot.rules.overrun_allowance * whole)))

    def _work_ahead(self, job: JobSnapshot, num_gpus: int) -> float:
        left = durations.work_left(job, self.snapshot.runs_of(job.id), self.horizon.start)
        if job.deadline is None and job.checkpointable:
            # Weeks of training that no plan could reach would only dilute the cost and its gap.
            return min(left, num_gpus * self.top_speed * SLOT_HOURS * (self.horizon.slots + 1))
        return left

    def _started(self, job: JobSnapshot) -> dict[str, Any] | None:
        runs = self.snapshot.open_runs_of(job.id)
        spans = self.horizon.runs((run.start, run.end) for run in runs)
        if not spans:
            return None
        first, last = runs[0], runs[-1]
        row = {"pinned": {"pool": subpool_id(first, self.snapshot), "runs": [list(span) for span in spans]}}
        if job.throughput is not None:
            # As the GPUs that it holds, should the type's speed have been edited since.
            speed = self.snapshot.fleet.pools[first.pool_id].speed
            size = {"throughput": min(job.throughput, first.num_gpus * speed), "gpu_step": first.num_gpus}
            return row | size | {"release": spans[0][0]}
        ahead = self._work_ahead(job, first.num_gpus)
        if last.completes and last.end <= self.horizon.end:
            restarts = self.snapshot.rules.resume_seconds // SLOT * (len(spans) - 1)
            working = max(0, sum(end - start for start, end in spans) - restarts)
            speed = durations.speed_on(self.snapshot.fleet.pools[first.pool_id], first)
            ahead = min(ahead, working * first.num_gpus * speed * SLOT_HOURS)
        return row | {"gpus": first.num_gpus, "work": ahead}

    def _waiting(self, job: JobSnapshot, release: int) -> dict[str, Any] | None:
        runs, horizon = self.snapshot.runs_of(job.id), self.horizon
        row: dict[str, Any]
        if job.throughput is not None:
            release = max(release, self.now)
            if release >= horizon.slot_of(job.deadline or 0):
                return None
            row = {"throughput": job.throughput, "gpu_step": job.gpu_step, "release": release}
        else:
            restart_hours = durations.restart_seconds(runs, self.snapshot.rules) / HOUR
            work = self._work_ahead(job, job.num_gpus) + restart_hours * job.num_gpus * self.top_speed
            row = {"gpus": job.num_gpus, "work": work}
            if job.pinned_start is not None and job.pinned_start >= self.snapshot.now:
                row["start_at"] = horizon.slot_from(job.pinned_start)
        if max(release, row.get("start_at", 0)) >= horizon.slots:
            return None
        barred, must_end_inside = self._limits_past_horizon(job, row.get("work", 0))
        if job.window:
            row["only_in"] = self._openings(job)
        elif must_end_inside:
            row["only_in"] = [[0, horizon.slots - 1]]
        if job.data_gb:
            row["data_gb"] = job.data_gb
        if job.cost_ceiling is not None:
            row["cost_ceiling"] = float(max(ZERO, job.cost_ceiling - durations.spent(runs)))
        return row | self._hardware(job, barred) | self._previous_placement(job)

    def _limits_past_horizon(self, job: JobSnapshot, work: float) -> tuple[set[int], bool]:
        """The pools that are barred, and whether the job must end inside the horizon.

        The engine cannot see a quote that ends or rises past the horizon. A job that could end before then
        has to. Another is barred from that pool, unless it is priced throughout and still the cheapest.
        """
        now, end = self.snapshot.now, self.horizon.end
        stops_by_itself = job.window or (job.checkpointable and job.deadline is None)
        if job.throughput is not None or stops_by_itself or (job.deadline and job.deadline <= end):
            return set(), False
        start = max(now, job.release)
        barred, costs, must_end_inside = set(), {}, False
        for pool in (pool for pool in self.rented if suits(job, pool, now)):
            seconds = int(work / job.num_gpus / pool.speed * HOUR) + SLOT
            if (tail := Tariff.covering(pool.offers, end - SLOT, end + seconds)) is None:
                continue
            if tail.lasts_until(end + seconds):
                whole = Tariff.covering(pool.offers, start, start + seconds) or tail
                costs[pool.id] = whole.cost(job.num_gpus, start, start + seconds)
                if not tail.has_price_rise:
                    continue
            if start + 4 * HOUR + seconds <= end:
                must_end_inside = True
            else:
                barred.add(pool.id)
        cheapest = min(costs, key=costs.__getitem__, default=None)
        if cheapest and (job.cost_ceiling is None or costs[cheapest] <= job.cost_ceiling):
            barred.discard(cheapest)
        return barred, must_end_inside

    def _openings(self, job: JobSnapshot) -> list[list[int]]:
        """An opening that the horizon cuts is left to a later plan, unless it is the only one."""
        spans = openings(job.window, self.snapshot.zone, self.horizon.start, self.horizon.end + SLOT)
        whole = [span for span in spans if span[1] <= self.horizon.end] or spans
        # Running into the horizon's end would mean running on, past the window.
        end = self.horizon.end - (0 if job.checkpointable else SLOT)
        return [list(run) for run in self.horizon.runs((opens, min(closes, end)) for opens, closes in whole)]

    def _hardware(self, job: JobSnapshot, barred: set[int]) -> dict[str, Any]:
        row: dict[str, Any] = {}
        if job.min_memory_gb:
            row["min_memory_gb"] = job.min_memory_gb
        if job.platform == "cuda":
            row["cuda_only"] = True
        if job.platform not in ("", "cuda") or self.has_slices:
            usable = (each for each in self.subpools if job.platform in ("", each.pool.platform))
            row["gpu_types"] = sorted({each.gpu_type for each in usable if each.suits(job)})
        if job.own_only:
            row["own_only"] = True
        if job.sites is not None:
            row["sites"] = sorted(self.snapshot.fleet.sites[site].slug for site in job.sites)
        barred |= job.declined_pools | self._minimum_above_ceiling(job)
        if job.has_command:
            barred |= {pool.id for pool in self.pools if launch_blocker(job, pool)}
            barred |= {pool.id for pool in self.rented if job.avoids_spot and pool.purchase == "spot"}
        if job.pinned_pool_id or barred or self.has_reservations:
            row["pools"] = [
                subpool.id
                for subpool in self.subpools
                if job.pinned_pool_id in (None, subpool.pool.id)
                and subpool.pool.id not in barred
                and (subpool.reservation is None or subpool.reservation.team_id == job.team_id)
            ]
        return row

    def _minimum_above_ceiling(self, job: JobSnapshot) -> set[int]:
        """The engine pays by the slot, and knows nothing of a provider's least billed time."""
        if job.cost_ceiling is None:
            return set()
        return {
            pool.id
            for pool in self.rented
            for offer in pool.offers
            if offer.min_billed_seconds > SLOT
            and Tariff((offer,)).cost(gpus_on(job, pool), 0, offer.min_billed_seconds) > job.cost_ceiling
        }

    def _previous_placement(self, job: JobSnapshot) -> dict[str, Any]:
        placement = self.snapshot.placements.get(job.id)
        if placement is None or placement.started or placement.prepare < self.snapshot.now:
            return {}
        start = self.horizon.slot_of(placement.start)
        full_price = self.snapshot.rules.move_price * placement.num_gpus
        price = full_price / (1 + start * SLOT_HOURS / HALF_PRICE_HOURS)
        if saving := self._saving_elsewhere(placement):
            price = min(price, saving / 2)
        pool = subpool_id(placement, self.snapshot)
        return {"promised": {"pool": pool, "start": start, "move_cost": round(price, 4)}}

    def _saving_elsewhere(self, placement: Placement) -> float:
        """What the cheapest pool of the same purchase option would save. A move must cost less than that."""
        pool = self.snapshot.fleet.pools.get(placement.pool_id)
        if not (pool and placement.cost):
            return 0
        if (key := (pool.purchase, placement.start)) not in self.prices:
            self.prices[key] = {
                other.id: float(offer.price_per_gpu_hour) / other.speed
                for other in self.pools
                if other.purchase == pool.purchase
                for offer in other.offers
                if offer.start <= placement.start < offer.end and not offer.is_prepaid
            }
        price = self.prices[key].get(pool.id)
        return float(placement.cost) * (1 - min(self.prices[key].values()) / price) if price else 0
