"""Spoiled files are taken or refused with a message. No reader crashes or hangs."""

import gzip
import io
import json
import signal
import traceback
from collections import Counter
from contextlib import contextmanager
from random import Random

import pyarrow
import pytest
from django.utils import timezone
from pyarrow import parquet

from core.imports.errors import Unreadable
from core.imports.importers import IMPORTERS
from core.imports.tables import Options
from core.models import Upload
from fleet.models import Cluster
from planner.engine.checker import require_room_for_started
from planner.engine.fields import ScenarioError
from planner.engine.parse import read_scenario
from planner.simulation.replay.logs import read_log
from tests.files import SAVINGS, records, zipped
from tests.planner.engine.samples import random_document, with_teams
from tests.security.conftest import undone
from tests.security.mutations import DEPTH, SEED, spoiled

CASES, CPU_SECONDS = 30 * DEPTH, 5
SAMPLES = {
    "fleet": ["traces/nodes/*"],
    "quotes": ["samples/quotes/*"],
    "rates": ["samples/rates/*"],
    "invoice": ["samples/invoices/*"],
    "metrics": ["traces/metrics/*"],
    "history": ["traces/jobs/slurm_*"],
    "log": ["traces/jobs/*"],
}


class Hang(BaseException):
    """No reader's `except Exception` swallows it."""


@contextmanager
def cpu_limit():
    def stop(*_):
        raise Hang

    before = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def fuzz(read, originals, folder):
    """`read` says whether it took the file. Each case that fails is left in `folder`."""
    random, outcomes, faults = Random(SEED), Counter(), {}
    for case in range(CASES):
        content = spoiled(originals[case % len(originals)], random)
        (path := folder / f"case-{case}").write_bytes(content)
        try:
            with cpu_limit():
                outcomes[read(path)] += 1
            path.unlink()
        except (Exception, Hang) as error:
            ours = [
                each for each in traceback.extract_tb(error.__traceback__) if "/lib/" not in each.filename
            ]
            places = " < ".join(f"{each.filename}:{each.lineno}" for each in ours[:-4:-1])
            faults.setdefault(places, f"{path}: {repr(error)[:200]}")
    assert not faults, "\n".join(f"{fault}\n  at {places}" for places, fault in faults.items())
    assert outcomes[True] and outcomes[False], f"The cases do not reach both ends of the reader: {outcomes}"


def shortened(document):
    if isinstance(document, dict):
        return {key: shortened(value) for key, value in document.items()}
    return list(map(shortened, document[:3])) if isinstance(document, list) else document


def samples(shared, kind):
    """The start of each public sample."""
    for path in sorted(path for pattern in SAMPLES.get(kind, ()) for path in shared.glob(pattern)):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if path.suffix == ".json":
            yield json.dumps(shortened(json.loads(content))).encode()
        else:
            yield b"".join(content.splitlines(keepends=True)[: 6 if path.suffix == ".csv" else 40])


def own_sheets(examples):
    header = list(dict.fromkeys(key for example in examples for key in example))
    rows = [header, *([str(example.get(key) or "") for key in header] for example in examples)]
    parquet.write_table(pyarrow.Table.from_pylist(records(rows)), columns := io.BytesIO())
    plain = SAVINGS["clean"](rows)
    others = [SAVINGS[name](rows) for name in ("JSON", "workbook", "gzip", "tabs in UTF-16", "JSON Lines")]
    return [*[plain] * 8, *others, zipped(a=plain), columns.getvalue()]


@pytest.mark.parametrize("kind", sorted(IMPORTERS))
def test_an_importer_takes_or_refuses_a_spoiled_file(company, take, shared, tmp_path, settings, kind):
    settings.DATA_FOLDER = tmp_path
    options = {"provider": "Cloudco", "currency": "EUR", "site": "North", "allow": True}

    def read(path):
        with undone():
            report = take(kind, path, by=company.admin, **options)
            Upload.objects.create(size=0, user=company.admin, uploaded_at=timezone.now(), report=report)
        return not report["errors"]

    Cluster.objects.create(name="Slurm", site=company.north, default_team=company.vision)
    company.submit(image="image", command="train", sites=[company.north])
    company.submit("inference", 8, None)
    # The example jobs are another company's, and would all be refused.
    rows = list(IMPORTERS[kind].export(company.admin) if kind == "jobs" else IMPORTERS[kind].examples)
    fuzz(read, [*samples(shared, kind), *own_sheets(rows)], tmp_path)


def test_a_spoiled_job_log_is_read_or_refused(shared, tmp_path):
    def read(path):
        try:
            return bool(read_log("log", path, Options()).jobs)
        except Unreadable:
            return False

    fuzz(read, list(samples(shared, "log")), tmp_path)


def test_a_spoiled_scenario_is_read_or_refused(tmp_path):
    def read(path):
        try:
            require_room_for_started(read_scenario(path))
        except ScenarioError:
            return False
        return True

    days = [with_teams(random_document(seed, 4, 12), seed) for seed in range(4)]
    fuzz(read, [json.dumps(day).encode() for day in days], tmp_path)
