"""Waiting for a job's end, and its exit status."""

import time
from collections.abc import Iterator

from gpuplan.client import output
from gpuplan.client.api import PATIENT_PAUSES, Api, Json


def pauses(longest: float) -> Iterator[float]:
    """Short at first, for a short job, and then easy on the server."""
    seconds = 0.5
    while True:
        yield seconds
        seconds = min(longest, seconds * 1.2)


def wait_until_over(api: Api, job_id: int) -> Json:
    api.pauses, waits = PATIENT_PAUSES, pauses(10)
    while not (job := api.get(f"jobs/{job_id}/"))["closed_at"]:
        time.sleep(next(waits))
    return job


def exit_status(api: Api, job: Json) -> int:
    """0 if it has completed, and otherwise its program's exit code, or 1. An array has its highest."""
    is_group = job["count"] > 1
    jobs = list(api.rows("jobs/", group=job["id"])) if is_group else [job]
    unfinished = [each for each in jobs if each["state"] != "completed"]
    if not unfinished:
        return 0
    failed = (each["id"] for each in unfinished if each["state"] == "failed")
    status = max((_exit_code(api, job_id) for job_id in failed), default=1)
    if is_group:
        output.remark(f"Of the {len(jobs)} jobs of {job['id']}, {len(unfinished)} did not complete.")
    else:
        output.remark(f"Job {job['id']} ended as {job['state']}. See gpuplan logs {job['id']}.")
    return status


def _exit_code(api: Api, job_id: int) -> int:
    code = api.get(f"jobs/{job_id}/log/")["exit_code"] or 1
    return min(255, code if code > 0 else 128 - code)
