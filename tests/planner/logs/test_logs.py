"""A job's log, from what runners send to what its team reads."""

import json
from datetime import timedelta
from pathlib import Path

import pytest
from django.utils import timezone
from rest_framework.test import APIClient

from core.models import Channel, Delivery, Notification, Role
from fleet.backends.runner.runner import PIECE, log_name, receipt_name
from gpuplan.tasks import tidy
from planner.jobs.services import job_cancel
from planner.logs import selectors, services
from planner.models import LogChunk
from tests.company import fresh
from tests.planner.dispatch.cloud import Program
from tests.planner.dispatch.launching import submit
from tests.planner.logs.server import Follower

ROUTE = "/api/v1/runner-reports/log/"


def running(company, cloud, *programs, **fields):
    job = submit(company, **fields)
    cloud.programs[job.pk] = list(programs)
    launch = company.start(job)
    company.run_for(40)
    return fresh(launch)


def part(launch, text, offset=0, rank=0, session=1):
    return {"key": launch.key, "rank": rank, "session": session, "pieces": [[offset, text]]}


def send(launch, body):
    return APIClient(headers={"Authorization": f"Bearer {launch.token}"}).post(ROUTE, body).status_code


def post(launch, *details, **more):
    assert send(launch, part(launch, *details, **more)) == 204


def amend_receipt(launch, **values):
    path = Path(launch.order.state, receipt_name(0))
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def finish(company, cloud, launch, **receipt):
    """The program ends, and its runner writes its last receipt before the dispatcher looks."""
    company.clock.shift(timedelta(seconds=400))
    cloud.live_on()
    amend_receipt(launch, **receipt)
    company.run_for(200)


def read(company, launch):
    return Follower(company, launch.job).read()


def test_a_follower_gets_each_character_once_however_it_is_delivered(company, cloud):
    launch = running(company, cloud)
    follower = Follower(company, launch.job)
    nothing = {"text": "", "offset": 0, "is_complete": False, "exit_code": None}
    assert follower.read() == nothing | {"note": "No output has arrived yet."}
    for text, offset in [("één\n", 0), ("één\n", 0), ("één\ntw", 0), ("two\n", 4), ("één\n", 0)]:
        post(launch, text, offset)
        follower.read()
    assert follower.text == "één\ntwo\n"
    finish(company, cloud, launch, exit_code=0, log_length=8)
    assert follower.read() == {"text": "", "offset": 8, "is_complete": True, "note": "", "exit_code": 0}
    assert send(launch, part(launch, "late\n", 8)) == 401


def test_machines_are_told_apart_even_in_the_middle_of_a_line(company, cloud):
    launch = running(company, cloud, gpus=16)
    post(launch, "a\nloading")
    post(launch, "...", 9)
    post(launch, "b\nc\n", rank=1)
    post(launch, "done\n", 12)
    assert read(company, launch)["text"] == "[0] a\n[0] loading...\n[1] b\n[1] c\n[0] done\n"


def test_a_progress_bar_gives_a_line_for_each_delivery(company, cloud):
    launch = running(company, cloud)
    post(launch, "\r1%\r2%")
    post(launch, "\r3%\r4%\n", 6)
    assert read(company, launch)["text"] == "2%\n4%\n"


def test_a_restart_and_a_gap_are_noted(company, cloud):
    launch = running(company, cloud)
    post(launch, "first\n")
    post(launch, "again\n", session=2)
    post(launch, "stale\n", 6)
    post(launch, "end\n", 2006, session=2)
    assert read(company, launch)["text"].splitlines() == [
        "first",
        "[gpuplan] The program restarted.",
        "again",
        "[gpuplan] The program printed 2,000 characters that were not kept.",
        "end",
    ]


def test_attempts_are_told_apart_and_each_failure_is_sent_with_its_last_lines(company, cloud):
    viewer, colleague = company.person("vera", Role.VIEWER), company.person("bob")
    viewer.teams.add(company.language)
    for name, team in [("own", company.language), ("other", company.vision), ("planners", None)]:
        Channel.objects.create(name=name, team=team, address="json://127.0.0.1:9/")
    first = running(company, cloud, Program(end="fail"), Program(end="fail"), retry_limit=1)
    post(first, output := "".join(f"step {step}\n" for step in range(30)) + "Out of memory")
    finish(company, cloud, first, log_length=len(output))
    assert (read(company, first)["is_complete"], read(company, first)["exit_code"]) == (False, 3)
    second = company.start(first.job)
    company.run_for(40)
    post(second, "KeyError: 'x'\n")
    finish(company, cloud, second, log_length=14, exit_code=-9)

    answer = read(company, second)
    assert answer["text"].splitlines()[-4:] == [
        "Out of memory",
        f"[gpuplan] Attempt 1 ended. {fresh(first).cause}.",
        "[gpuplan] Attempt 2 starts on Cloudco.",
        "KeyError: 'x'",
    ]
    assert (answer["is_complete"], answer["exit_code"]) == (True, 137)
    quoting = Notification.objects.filter(body__contains="The end of its log")
    retried, failed = (each.body for each in quoting.filter(user=company.lead).order_by("pk"))
    assert "log:\nstep 21\n" in retried and retried.endswith("\nOut of memory")
    assert failed.endswith("KeyError: 'x'") and "memory" not in failed
    assert not quoting.filter(user__in=[viewer, colleague]).exists()
    assert {each.channel.name for each in Delivery.objects.all() if "KeyError" in each.body} == {"own"}


def test_a_long_log_keeps_its_beginning_and_end_and_its_offsets(company, cloud, monkeypatch):
    for name, size in [("HEAD", 100), ("TAIL", 200), ("FULL_CHUNK", 50)]:
        monkeypatch.setattr(services, name, size)
    monkeypatch.setattr(selectors, "CHUNKS_PER_READ", 2)
    launch = running(company, cloud)
    live, behind = Follower(company, launch.job), Follower(company, launch.job)
    lines = [f"line {number:04}\n" for number in range(100)]
    for number, line in enumerate(lines):
        post(launch, line, 10 * number)
        if number % 10 == 9:
            live.read()
    finish(company, cloud, launch, log_length=1000)
    while not behind.read()["is_complete"]:
        pass
    cut = "[gpuplan] 700 characters were cut here, as the log is too long.\n"
    assert live.text == "".join(lines)
    assert behind.text == "".join([*lines[:10], cut, *lines[80:]]) and behind.last["offset"] == 1000
    assert LogChunk.objects.count() == 6
    download = company.browser(company.lead).get(f"/jobs/{launch.job_id}/log.txt")
    assert (download.text, download["Content-Type"]) == (behind.text, "text/plain; charset=utf-8")
    assert download["Content-Disposition"].startswith("attachment")
    behind.last["offset"] = 500
    assert behind.read()["text"].startswith(f"{cut.replace('700', '300')}line 0080")


def test_output_in_the_durable_location_arrives_while_it_runs_and_at_the_end(company, cloud):
    launch = running(company, cloud)
    file = Path(launch.order.state, log_name(0))
    post(launch, "posted\n")
    file.write_text(json.dumps(part(launch, "stored\n", 7)))
    amend_receipt(launch, log_stored=14)
    company.run_for(20)
    assert read(company, launch)["text"] == "posted\nstored\n"
    file.write_text(json.dumps(part(launch, "stored\nlast\n", 7)))
    finish(company, cloud, launch, log_length=19)
    assert read(company, launch)["text"] == "posted\nstored\nlast\n"


def test_a_vanished_machine_may_have_printed_more(company, cloud):
    launch = running(company, cloud, Program(60, "vanish"), retry_limit=0)
    post(launch, "so far\n")
    company.run_for(300)
    answer = read(company, launch)
    assert answer["text"] == "so far\n[gpuplan] The program may have printed more than arrived here.\n"
    assert (answer["is_complete"], answer["exit_code"]) == (True, None)


def test_the_back_ends_log_is_dropped_if_the_runner_delivers_during_the_release(company, cloud):
    launch, cloud.console = running(company, cloud), b"hello\n"
    job_cancel(launch.job, by=company.lead, now=timezone.now())
    company.run_for(1, step=1)
    post(launch, "hello\n")
    amend_receipt(launch, outcome="interrupted", log_length=6)
    company.run_for(200)
    assert (read(company, launch)["text"], fresh(launch.job).state) == ("hello\n", "cancelled")


@pytest.mark.parametrize("environment", [{}, {"HF_TOKEN": "secret:hub"}])
def test_the_back_ends_log_is_shown_only_if_it_can_hold_no_secret(company, cloud, environment):
    cloud.console = b"\x1b[31mhf_abcdef \xff\0\n"
    launch = running(company, cloud, Program(60, "vanish"), retry_limit=0, environment=environment)
    company.run_for(300)
    answer = read(company, launch)
    if environment:
        assert not answer["text"] and "secrets are not redacted there" in answer["note"]
    else:
        assert answer["text"].endswith("the log on Cloudco:\nhf_abcdef \ufffd\n")


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_batch_log_that_is_a_link_is_not_read(company, cloud, tmp_path, link):
    launch = running(company, cloud, Program(60, "vanish"), retry_limit=0)
    (other := tmp_path / "vision.log").write_text("another team's\n")
    link(Path(f"{launch.order.state}.log"), other)
    company.run_for(300)
    assert (read(company, launch)["text"], fresh(launch.job).state) == ("", "failed")


def test_a_failing_log_does_not_hold_up_the_release(company, cloud, monkeypatch):
    launch = running(company, cloud, Program(60, "fail"), retry_limit=0)
    monkeypatch.setattr(services, "_log_for", None)
    company.run_for(200)
    assert (cloud.billed(), fresh(launch.job).state) == ([], "failed")


def test_a_job_without_a_log_says_why(company, cloud):
    def note(job):
        answer = Follower(company, job).read()
        return answer["note"], answer["is_complete"]

    job = submit(company)
    assert note(job) == ("The job has not started yet.", False)
    launch = company.start(job)
    assert note(job) == ("The job is starting on Cloudco.", False)
    company.run_for(40)
    finish(company, cloud, launch, log_length=0)
    assert note(job) == ("The program printed nothing.", True)
    job_cancel(by_hand := submit(company, command=None), by=company.lead, now=timezone.now())
    assert note(by_hand) == ("There is no log, as gpuplan has not launched this job.", True)


def test_a_log_is_deleted_a_month_after_its_job_has_ended(company, cloud, settings):
    launch = running(company, cloud)
    post(launch, "old\n")
    finish(company, cloud, launch, log_length=4)
    for days, kept_days in [(29, 30), (2, 0)]:
        settings.JOB_LOG_DAYS = kept_days
        company.clock.shift(timedelta(days=days))
        tidy()
        assert read(company, launch)["text"] == "old\n"
    settings.JOB_LOG_DAYS = 30
    tidy()
    assert read(company, launch)["note"] == "The log was deleted, as logs are kept for 30 days."
    assert not LogChunk.objects.exists()


def test_only_the_team_reads_a_log_and_reads_it_as_text(company, cloud):
    launch = running(company, cloud)
    post(launch, "<script>alert(1)</script>\n")
    (outsider := company.person("olga", Role.LEAD)).teams.set([company.vision])
    page = f"/jobs/{launch.job_id}/"
    viewer = company.person("vera", Role.VIEWER)
    for user, status in [
        (company.person("bob"), 200),
        (company.planner, 200),
        (outsider, 404),
        (viewer, 403),
    ]:
        browser = company.browser(user)
        paths = (f"{page}log/", f"{page}log.txt", f"/api/v1{page}log/")
        assert {browser.get(path).status_code for path in paths} == {status}
        for path in (page, f"{page}log/"):
            text = browser.get(path).text
            assert ("&lt;script&gt;alert" in text) == (status == 200) and "<script>alert" not in text


def test_a_group_and_a_wrong_offset_are_refused(company, cloud):
    api, group, job = company.api(company.lead), submit(company, count=2), submit(company)
    answer = api.get(f"/api/v1/jobs/{group.pk}/log/")
    assert answer.status_code == 409 and "each of them has its own log" in answer.json()["detail"]
    for query in ("offset=-1", "offset=x", "ofset=1"):
        assert api.get(f"/api/v1/jobs/{job.pk}/log/?{query}").status_code == 400


def test_an_offset_past_the_end_goes_on_from_the_end(company, cloud):
    post(launch := running(company, cloud), "kept\n")
    follower = Follower(company, launch.job)
    follower.last["offset"] = 10**30
    assert (follower.read()["text"], follower.last["offset"]) == ("", 5)


def test_a_malformed_part_is_refused(company, cloud):
    launch = running(company, cloud)
    wrong = [{"key": "other"}, {"rank": 1}, {"session": "1"}, {"pieces": [[0]]}, {"pieces": [[-1, "a"]]}]
    for change in [*wrong, {"pieces": [[0, 1]]}, {"pieces": [[0, "a" * (PIECE + 1)]]}]:
        assert send(launch, part(launch, "a") | change) == 400
    assert send(launch, []) == 400 and not LogChunk.objects.exists()
