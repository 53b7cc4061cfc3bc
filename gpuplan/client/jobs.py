"""`gpuplan jobs`, `why` and `cancel`."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from itertools import islice

from gpuplan.client import output
from gpuplan.client.api import Api, Json
from gpuplan.client.errors import Failure, Refused

# So that a job that has just failed does not vanish from the list.
RECENT, RECENT_JOBS = timedelta(days=1), 20
HEAD = ("ID", "NAME", "OWNER", "TEAM", "STATE", "GPUS", "POOL", "START", "END")


@contextmanager
def about_job(job_id: int) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        if error.code == "not_found":
            raise Refused(f"There is no job {job_id} that you may see.", 404, error.code) from None
        raise


def job_number(api: Api, text: str) -> int:
    """`17`, or as in Slurm `17_3` for the index 3 of the array 17."""
    number, _, index = text.partition("_")
    if not index:
        return int(number)
    for member in api.rows("jobs/", group=number):
        if member["name"].endswith(f" #{int(index)}"):
            return int(member["id"])
    raise Failure(f"There is no array {number} with the index {index} that you may see.")


def jobs(api: Api, given: argparse.Namespace) -> int:
    found = _one_or_members(api, job_number(api, given.job)) if given.job else _listed(api, given)
    found.sort(key=lambda job: job["id"])
    if given.json:
        output.print_json(found)
    elif found:
        output.print_table(HEAD, [_row(job) for job in found])
    else:
        output.say(
            "No jobs." if given.all or given.state else "No open jobs. --all lists those that are over."
        )
    return 0


def why(api: Api, given: argparse.Namespace) -> int:
    job_id = job_number(api, given.job)
    with about_job(job_id):
        found = api.get(f"jobs/{job_id}/explanation/")
    if given.json:
        output.print_json({"id": job_id} | found)
    else:
        output.say(found["text"])
        for each in found["helps"]:
            output.say(f"  Would help: {each['text']}")
    return 0


def cancel(api: Api, given: argparse.Namespace) -> int:
    """One job that cannot be cancelled does not keep the others running."""
    cancelled, faults = [], []
    for job_id in [job_number(api, text) for text in given.jobs]:
        try:
            with about_job(job_id):
                job = api.post(f"jobs/{job_id}/cancel/", {}, key=os.urandom(16).hex())
        except Refused as error:
            faults.append(f"Job {job_id} was not cancelled. {error}")
            continue
        cancelled.append(job)
        if not given.json:
            output.say(f"{'Cancelled' if job['closed_at'] else 'Stopping'} job {job_id}: {job['name']}")
    if given.json and cancelled:
        output.print_json(cancelled if len(given.jobs) > 1 else cancelled[0])
    if faults:
        raise Failure(" ".join(faults))
    return 0


def _one_or_members(api: Api, job_id: int) -> list[Json]:
    with about_job(job_id):
        job = api.get(f"jobs/{job_id}/")
    return list(api.rows("jobs/", group=job_id)) or [job]


def _listed(api: Api, given: argparse.Namespace) -> list[Json]:
    query = {
        "submitted_by": api.get("me/")["username"] if given.mine else given.user,
        "team": given.team,
        "project": given.project,
        "state": given.state,
        # An array's state says little about its jobs'.
        "top_level": None if given.state else "true",
    }
    if given.all or given.state:
        return list(islice(api.rows("jobs/", **query), given.limit))
    found = {job["id"]: job for job in islice(api.rows("jobs/", **query, open="true"), given.limit)}
    since = datetime.now(UTC) - RECENT
    for job in api.get("jobs/", **query, open="false", page_size=RECENT_JOBS)["results"]:
        if job["closed_at"] and datetime.fromisoformat(job["closed_at"]) > since:
            found[job["id"]] = job
    return [found[job_id] for job_id in sorted(found, reverse=True)[: given.limit]]


def _row(job: Json) -> list[object]:
    gpus = job.get("chosen_gpus") or "/".join(map(str, job["gpu_choices"])) or job["gpus"]
    return [
        *(job[name] for name in ("id", "name", "submitted_by", "team")),
        job["state"] + (", late" if job["is_late"] else ""),
        f"{job['count']}×{gpus}" if job["count"] > 1 else gpus,
        job["planned_pool"],
        output.moment(job["planned_start"]),
        output.moment(None if job["state"] == "held" else job["closed_at"] or job["planned_finish"]),
    ]
