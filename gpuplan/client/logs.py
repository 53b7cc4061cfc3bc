"""`gpuplan logs`."""

import argparse
import sys
import time
from collections.abc import Iterator

from gpuplan.client import output
from gpuplan.client.api import PATIENT_PAUSES, Api, Json
from gpuplan.client.errors import Failure, Refused
from gpuplan.client.jobs import about_job, job_number
from gpuplan.client.waiting import pauses


def logs(api: Api, given: argparse.Namespace) -> int:
    job_id = job_number(api, given.job)
    if given.json:
        parts = list(_parts(api, job_id, given.follow))
        output.print_json({"id": job_id} | parts[-1] | {"text": "".join(part["text"] for part in parts)})
    else:
        print_whole_log(api, job_id, follow=given.follow)
    return 0


def print_whole_log(api: Api, job_id: int, *, follow: bool) -> None:
    note = ""
    try:
        for part in _parts(api, job_id, follow):
            output.print_log(part["text"])
            if part["note"] and part["note"] != note:
                output.remark(note := part["note"])
    finally:
        if sys.stdout.isatty():  # The log may have left a colour on.
            output.print_log("\x1b[0m")


def _parts(api: Api, job_id: int, follow: bool) -> Iterator[Json]:
    offset, waits = 0, pauses(5)
    while True:
        try:
            with about_job(job_id):
                part = api.get(f"jobs/{job_id}/log/", offset=offset)
        except Refused as error:
            if error.status == 409:
                raise Failure(f"{error} gpuplan jobs {job_id} lists them.") from None
            raise
        yield part
        if part["is_complete"] or not (follow or part["text"]):
            return
        offset = part["offset"]
        if follow:
            api.pauses = PATIENT_PAUSES
            waits = pauses(5) if part["text"] else waits
            time.sleep(next(waits))
