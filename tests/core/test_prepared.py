"""A prepared query gives what the ordinary one gives, also when it is used again with other values."""

from datetime import timedelta

import pytest
from django.db import connection
from django.db.models import Exists, F, OuterRef, Q
from django.db.models.sql.compiler import SQLCompiler
from django.forms import model_to_dict
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from core.models import Team
from core.prepared import prepared
from planner.models import Job
from tests.company import local

NAMES = ["plain", "PLAIN", "100%", "a_b", "axb", "it's", "%s", "30000"]


def plain(found):
    if isinstance(found, Job):
        loaded = {name: value for name, value in vars(found).items() if name != "_state"}
        return loaded, {name: row and model_to_dict(row) for name, row in found._state.fields_cache.items()}
    if isinstance(found, tuple):
        return getattr(found, "_fields", None), *found
    if isinstance(found, dict):
        return {key: plain(each) for key, each in found.items()}
    return [plain(each) for each in found] if hasattr(found, "__getitem__") and found != str(found) else found


def test_it_agrees_with_the_ordinary_query_for_every_value(company):
    jobs = [
        company.submit(name=name, gpus=8 + 8 * (n % 2), deadline=f"{14 + n}:00", team=team)
        for n, (name, team) in enumerate(zip(NAMES, [company.language, company.vision] * 4, strict=True))
    ]
    ids = [job.pk for job in jobs]
    numbers = [ids[0], ids[1], 30_000, 0, -1, 2**70, None, str(ids[2])]
    times = [local("15:00"), local("17:00").astimezone(timezone.get_fixed_timezone(-300)), local("23:00")]
    lists = [ids[:2], ids[2:4], [ids[0]] * 2, [], set(ids[:3]), [None, ids[1]], list(range(1, 500))]
    cases = [
        (numbers, lambda of, pk: of(Job).filter(pk=pk)),
        (numbers, lambda of, pk: of(Job).exclude(pk=pk).order_by("-pk").first()),
        (numbers, lambda of, pk: of(Job).filter(pk=pk).exists()),
        (numbers, lambda of, pk: of(Job).filter(~Q(pk=pk) & (Q(gpus=8) | Q(name="a_b"))).count()),
        ([*NAMES, ""], lambda of, name: of(Job).filter(name=name).select_related("team", "window")),
        (NAMES, lambda of, name: of(Job).filter(name__iexact=name).values("pk", who=F("team__name"))),
        (NAMES, lambda of, name: of(Job).filter(name__startswith=name).defer("command")),
        (NAMES, lambda of, name: of(Job).get(name=name)),
        (times, lambda of, at: of(Job).filter(deadline__gt=at).values_list("pk", "deadline", named=True)),
        (times, lambda of, at: of(Job).filter(deadline__range=(at - timedelta(hours=1), at)).in_bulk()),
        (times, lambda of, at: of(Job).filter(deadline__date=at).values_list("name", flat=True)),
        (lists, lambda of, pks: of(Job).filter(pk__in=pks).values_list()),
        (lists, lambda of, pks: of(Job).filter(pk__in=pks).count()),
        (lists, lambda of, pks: of(Job).filter(pk__in=pks).values("gpus").distinct().order_by("team")),
        (lists, lambda of, pks: of(Job).filter(team__in=of(Job).filter(pk__in=pks).values("team")[:1])),
        (lists, lambda of, pks: Job.objects.filter(pk__in=of(Job).filter(pk__in=pks))),
        ([company.language, company.vision], lambda of, team: of(Job).filter(team=team)),
        ([{}, [], {"a": "b"}], lambda of, value: of(Job).filter(environment=value).count()),
        (
            ids[:2],
            lambda of, pk: of(Job).filter(pk=pk) | of(Job).filter(gpus=16) & of(Job).filter(name="axb"),
        ),
        (ids[:2], lambda of, pk: of(Job).select_for_update().filter(pk=pk).first()),
        ([1, 3, 0], lambda of, number: of(Job).order_by("pk")[:number]),
        ([1, 3], lambda of, number: of(Job).order_by("pk")[number]),
        (["Vision", "Language"], lambda of, name: of(Job).filter(Exists(teams(name)))),
    ]

    def teams(name):
        return Team.objects.filter(name=name, pk=OuterRef("team"))

    for number, (values, ask) in enumerate(cases):
        for value in values * 2:
            expected = plain(ask(lambda model: model.objects.all(), value))
            assert plain(ask(prepared, value)) == expected, (number, value)


def test_a_second_use_writes_no_sql_and_still_asks_the_database(company, monkeypatch):
    def names(team):
        teams = prepared(Team).filter(Q(pk__in=[team.pk]) | Q(name=team.slug))
        rows = prepared(Job).filter(team__in=teams, submitted_at__lte=timezone.now())
        return list(rows.values_list("name", flat=True))

    assert names(company.vision) == []
    company.clock.shift(60)
    company.submit(name="new")
    monkeypatch.delattr(SQLCompiler, "as_sql")
    with CaptureQueriesContext(connection) as queries:
        assert (names(company.language), names(company.vision)) == (["new"], [])
    assert len(queries) == 2


def test_the_time_zone_of_the_moment_counts(company):
    company.submit(deadline="23:30")
    for zone, expected in (("Europe/Berlin", 1), ("Asia/Tokyo", 0)):
        with timezone.override(zone):
            assert prepared(Job).filter(deadline__day=F("submitted_at__day")).count() == expected


def test_it_fails_and_writes_as_a_queryset_does(company):
    with pytest.raises(Team.DoesNotExist):
        prepared(Team).get(name="None")
    with pytest.raises(Team.MultipleObjectsReturned):
        prepared(Team).get(home_site=company.north)
    with pytest.raises(ValueError, match="expected a number"):
        prepared(Team).get(pk="text")
    chosen = [company.vision.pk]
    rows = prepared(Team).filter(pk__in=chosen)
    chosen.clear()
    assert [team.may_rent for team in rows] == [True]
    assert rows.update(may_rent=False) == 1
    assert [team.may_rent for team in rows] == [False]
