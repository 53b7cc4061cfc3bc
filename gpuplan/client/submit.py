"""`gpuplan submit`."""

import argparse
import os
import re
from collections.abc import Iterator
from decimal import Decimal

from gpuplan.client import output
from gpuplan.client.api import Api, Json
from gpuplan.client.errors import Failure, NoAnswer
from gpuplan.client.job_request import job_request
from gpuplan.client.logs import print_whole_log
from gpuplan.client.waiting import exit_status, wait_until_over


def submit(api: Api, given: argparse.Namespace) -> int:
    if given.follow and given.json:
        raise Failure("--follow prints the log, so it does not go with --json. Use --wait.")
    key = given.idempotency_key or os.urandom(16).hex()
    if not re.fullmatch(r"[!-~]{1,200}", key):
        raise Failure("--idempotency-key takes up to 200 ASCII characters, without spaces.")
    read = api.post("jobs/read-script/", job_request(given, given.command))
    fields = read.pop("job")
    if given.follow and str(fields.get("count", 1)) != "1":
        raise Failure("An array has a log for each job. Use --wait, or gpuplan logs ID_INDEX --follow.")
    # First, since afterwards the job would compete with itself.
    preview = api.post("jobs/preview/", fields) if given.dry_run else _preview_if_any(api, fields)
    job = fields | {"id": None} if given.dry_run else _create(api, fields, key)
    if not given.json:
        for line in _report(job, read, preview):
            output.say(line)
    status = 0
    if (given.wait or given.follow) and not given.dry_run:
        if given.json:
            output.remark(f"Waiting for job {job['id']}.")
        if given.follow:
            print_whole_log(api, job["id"], follow=True)
        job = wait_until_over(api, job["id"])
        status = exit_status(api, job)
    if given.json:
        output.print_json(job | read | {"preview": preview})
    return status


def _preview_if_any(api: Api, fields: Json) -> Json:
    """A preview that fails must not keep the job from being submitted."""
    try:
        return api.post("jobs/preview/", fields)
    except NoAnswer as error:
        alternatives: Json = dict.fromkeys(["likely", "cheapest", "earliest"])
        return alternatives | {"helps": [], "note": f"There is no preview. {error}"}


def _create(api: Api, fields: Json, key: str) -> Json:
    try:
        return api.post("jobs/", fields, key=key)
    except NoAnswer as error:
        advice = f"The job may have been submitted. To try again safely, add --idempotency-key {key}"
        raise Failure(f"{error} {advice}") from None


def _report(job: Json, read: Json, preview: Json) -> Iterator[str]:
    is_sweep = str(job.get("count", 1)) != "1"
    choices = list(map(str, job.get("gpu_choices") or filter(None, [job.get("gpus")])))
    sizes = " or ".join(filter(None, [", ".join(choices[:-1]), *choices[-1:]]))
    size = f"{sizes} {job.get('gpu_type') or 'A100'}" if sizes else "a daily profile"
    size = f"{job['count']} jobs of {size}" if is_sweep else size
    size += f", {job['max_running']} at a time" if job.get("max_running") else ""
    head = f"Submitted job {job['id']}" if job["id"] else "Would submit"
    yield f"{head}: {job['name']} ({size}; {job['kind']} for {job['team']})"

    currency, likely = read["currency"], preview["likely"]
    lines = []
    if likely:
        lines.append(("First job" if is_sweep else "Likely", _prospect(likely, currency)))
    cheapest, earliest = preview["cheapest"], preview["earliest"]
    if cheapest and not (likely and Decimal(likely["cost"]) <= Decimal(cheapest["cost"])):
        lines.append(("Cheapest", _prospect(cheapest, currency)))
    if earliest and earliest != cheapest and not (likely and likely["finish"] <= earliest["finish"]):
        lines.append(("Earliest", _prospect(earliest, currency)))
    lines += [("Would help", each["text"]) for each in preview["helps"]]
    lines.append(("Warning", preview.get("warning", "")))
    lines += [("Note", text) for text in (preview["note"], *read["notes"])]
    if read["slurm_only"]:
        lines.append(("On Slurm", f"{' '.join(read['slurm_only'])} (ignored elsewhere)"))
    lines += [("Ignored", f"{each['option']}: {each['reason']}") for each in read["ignored"]]
    yield from (f"  {label:<10}  {text}" for label, text in lines if text)


def _prospect(found: Json, currency: str) -> str:
    gpus = f"{found['gpus']} GPUs of " if (found.get("gpus") or 0) > 1 else ""
    cost = f"{Decimal(found['cost']):,.2f} {currency}"
    hours, minutes = divmod(-(-found["late_seconds"] // 60), 60)
    late = f", {f'{hours:,} h ' if hours else ''}{minutes} min late" if found["late_seconds"] else ""
    span = f"{output.moment(found['start'])} to {output.moment(found['finish'])}"
    return f"{span} on {gpus}{found['pool']}, {cost}{late}"
