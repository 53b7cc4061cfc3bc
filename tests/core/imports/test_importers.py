"""The way in that all kinds of file share."""

import gzip
import io
import json
import random
from datetime import datetime
from decimal import Decimal

import openpyxl
import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.core.management import CommandError, call_command
from django.utils import timezone

from core.imports.importers import IMPORTERS
from core.leases import LEASE
from core.models import ChangeRecord, Team, Upload
from core.services import uploads
from fleet.models import Cluster, Provider, Quote
from planner.models import Job, ReplanRequest
from tests.files import SAVINGS, delimited, zipped

at = datetime.fromisoformat
TABLES = {
    "quotes": [
        [
            "provider",
            "location",
            "gpu_type",
            "instance_gpus",
            "purchase",
            "rate",
            "currency",
            "unit",
            "per",
            "valid_until",
        ],
        [
            "Müller",
            "köln",
            "H100",
            8,
            "on demand",
            Decimal("1234.50"),
            "EUR",
            "month",
            "instance",
            at("2026-04-03 06:00"),
        ],
        ["Müller", "köln", "H200", 1, "spot", Decimal("2.125"), "EUR", "hour", "gpu", at("2026-04-13 18:00")],
        [
            "Other",
            "oslo",
            "A100",
            4,
            "spot",
            Decimal("0.0004"),
            "USD",
            "second",
            "gpu",
            at("2026-05-20 18:00"),
        ],
    ],
    "rates": [
        ["Date", "USD", "JPY", "IDR"],
        [at("2026-02-03 00:00"), Decimal("1.168"), Decimal("186.75"), Decimal("20082.05")],
        [at("2026-02-13 00:00"), Decimal("1.1711"), Decimal("185"), Decimal("20001")],
        [at("2026-02-16 00:00"), Decimal("1.2"), Decimal("185.5"), Decimal("19999.9")],
    ],
    "fleet": [
        ["site", "gpu_type", "gpus", "rack"],
        ["Zürich", "NVIDIA H100 80GB HBM3", Decimal(1536), None],
        ["Zürich", "A100", Decimal(32), "r1"],
        ["Zürich", "MI300X", Decimal(64), "r1"],
    ],
    "jobs": [
        ["name", "team", "kind", "gpus", "hours", "deadline", "checkpointable", "cost_ceiling"],
        [
            "Größe",
            "Language",
            "Fine-tuning",
            64,
            Decimal("2.5"),
            at("2026-03-04 18:00"),
            False,
            Decimal("1500.50"),
        ],
        ["Total recall", "vision", "batch", 8, Decimal("1.125"), at("2026-03-13 06:30"), True, None],
        ["try", "vision", "experiment", 8, Decimal("0.75"), None, False, None],
    ],
}
SHEET = "provider,gpu_type,price_per_gpu_hour,currency\n"


def meaning(report):
    assert not report["errors"]
    return report["rows"], [
        {key: value for key, value in record.items() if key != "row"} for record in report["records"]
    ]


def places(report):
    return [(error["row"], error["column"]) for error in report["errors"]]


@pytest.mark.parametrize("kind", TABLES)
def test_every_way_of_saving_a_file_means_the_same(take, kind):
    clean = meaning(take(kind, SAVINGS["clean"](TABLES[kind]), apply=False))
    assert (clean[0], len(clean[1])) == (3, 3)
    for name, save in SAVINGS.items():
        report = take(kind, save(TABLES[kind]), apply=False)
        if kind == "jobs" and name == "zip in parts":
            report["records"].sort(key=lambda record: [row[0] for row in TABLES[kind]].index(record["name"]))
        assert meaning(report) == clean, name


@pytest.mark.parametrize("kind", TABLES)
def test_the_same_file_twice_changes_nothing_and_an_export_imports_as_unchanged(company, take, kind):
    content = delimited(TABLES[kind])
    assert take(kind, content)["summary"]["new"] == 3
    company.plan()
    before = ChangeRecord.objects.count()
    again = [take(kind, content)]
    assert ChangeRecord.objects.count() == before
    again += [
        take(kind, company.browser(company.admin).get(f"/files/{kind}/export.{ending}").content)
        for ending in ("csv", "xlsx")
    ]
    for report in again:
        assert (report["errors"], report["summary"]["new"], report["summary"]["changed"]) == ([], 0, 0)
        assert report["summary"]["unchanged"] >= 3
    assert not ReplanRequest.objects.exists()


@pytest.mark.parametrize("ending", ["csv", "xlsx"])
def test_every_template_can_be_imported(company, take, ending):
    Team.objects.create(name="Example team", slug="example-team", home_site=company.north)
    Cluster.objects.create(name="Slurm", site=company.north, default_team=company.vision)
    for kind, importer in IMPORTERS.items():
        report = take(kind, company.browser(company.admin).get(f"/files/{kind}/template.{ending}").content)
        assert (report["errors"], report["summary"]["new"]) == ([], len(importer.examples))


def test_exported_text_is_no_formula_and_comes_back_as_it_was(company, take):
    names = ["=HYPERLINK(1)", "'=x", "-1"]
    for name in names:
        company.submit(name=name, command=["echo", "a,b"])
    browser = company.browser(company.lead)
    files = [browser.get(f"/files/jobs/export.{ending}").content for ending in ("csv", "xlsx")]
    assert b"\n'=HYPERLINK(1)," in files[0]
    assert {cell.data_type for cell in openpyxl.load_workbook(io.BytesIO(files[1])).active["A"]} == {"s"}
    for content in files:
        assert [(record["name"], record["outcome"]) for record in take("jobs", content)["records"]] == [
            (name, "unchanged") for name in names
        ]


def test_every_error_is_named_by_row_and_column_and_nothing_is_imported(take):
    report = take(
        "quotes",
        f"{SHEET}New,H100,2.00,EUR\nNew,,call us,EUR\nNew,H200,0,EUR\nNew,B200,$3,EUR\nNew,A100,1,50,EUR\n",
    )
    rate = "price_per_gpu_hour"
    assert places(report) == [(3, rate), (3, "gpu_type"), (4, rate), (5, rate), (6, "")]
    assert not Provider.objects.filter(name="New").exists()


@pytest.mark.parametrize(
    ("content", "question", "answer", "field", "value"),
    [
        (f'{SHEET}New,H100,"1,234",EUR', "decimal_mark", ",", "price_per_gpu_hour", "1.234"),
        ("provider;gpu_type;price\nNew;H100;1.234 €", "decimal_mark", ",", "price_per_gpu_hour", "1234"),
        ("provider,gpu_type,price\nNew,H100,2", "currency", "CHF", "currency", "CHF"),
        ("gpu_type,price\nH100,2 €", "provider", "New", "provider", "New"),
        ("provider,gpu_type,gpus,price\nNew,H100,8,24 €", "per", "instance", "price_per_gpu_hour", "3"),
        (
            "provider,gpu_type,price,until\nNew,H100,2 €,05/04/2026",
            "date_order",
            "day",
            "valid_until",
            "2026-04-06T00:00:00+02:00",
        ),
    ],
)
def test_what_is_ambiguous_is_asked_and_never_guessed(take, content, question, answer, field, value):
    report = take("quotes", content)
    assert (report["questions"], report["applied"]) == ([question], False)
    assert take("quotes", content, **{question: answer})["records"][0][field] == value


def test_currency_and_unit_may_stand_in_the_header_or_under_it(take):
    for content in (
        "provider,gpu_type,Price (USD/min)\nNew,H100,0.05",
        "provider,gpu_type,price\n,,USD/min\nNew,H100,0.05",
    ):
        (record,) = take("quotes", content, apply=False)["records"]
        assert (record["price_per_gpu_hour"], record["currency"]) == ("3", "USD")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (SHEET, "no rows"),
        (b"%PDF-1.7", "a PDF"),
        (bytes(range(256)) * 9, "not text"),
        (gzip.compress(SHEET.encode() * 999)[:-30], "damaged or cut off"),
        ('[{"a": 1},]', "not valid JSON"),
        ('```json\n[{"a": 1}]\n```', "not valid JSON"),
        ('// exported today\n{"a": 1}', "not valid JSON"),
        ("[" * 60 + "]" * 60, "50 levels"),
        (zipped(**{"xl/workbook.xml": "x"}), "cannot be read as a workbook"),
        (f'{SHEET}"New,H100,2,EUR\nNew,H200,2,EUR\n', "never closed"),
        (f"{SHEET}A,H100,2.25,EUR\nB,H100,2.25,EUR\nC,H100,2.2", "cut off"),
        ("gpu_type,price,Price\nH100,1,2", "two columns"),
        ("<html>", "web page"),
        ("Date,USD,JPY\n2026-01-02,1.1,180", "looks like exchange rates"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_file_that_cannot_be_read_says_why(take, content, cause):
    assert cause in take("quotes", content)["errors"][0]["message"]


@pytest.mark.parametrize(
    ("limit", "content"),
    [
        ("MAX_UPLOAD_BYTES", SHEET * 99),
        ("MAX_UNPACKED_BYTES", zipped(a=b" " * 10**6)),
        ("MAX_UNPACKED_BYTES", gzip.compress(b" " * 10**6)),
        ("MAX_ROW_BYTES", SHEET + "x" * 2000),
        ("MAX_DOCUMENT_BYTES", json.dumps([{"a": "b"}] * 200)),
        ("MAX_FILE_ROWS", SHEET + "New,H100,2,EUR\n" * 1001),
    ],
    ids=range(6),
)
def test_past_a_limit_the_file_is_refused(take, settings, limit, content):
    setattr(settings, limit, 1000)
    assert "the limit of" in take("quotes", content)["errors"][0]["message"]


@pytest.mark.parametrize("kind", TABLES)
def test_damaged_files_never_crash_the_reader(take, kind):
    chance = random.Random(kind)
    for save in SAVINGS.values():
        for _ in range(12):
            content = bytearray(save(TABLES[kind]))
            for _ in range(chance.randint(1, 3)):
                start = chance.randrange(len(content))
                content[start : start + chance.choice([0, 1, 9])] = chance.choice(
                    [b"", b'"', b"-", b"9" * 30, b"\n", b"\xff", b"e9"]
                )
            report = take(kind, bytes(content), apply=False)
            assert report["errors"] or report["rows"]


def upload(content, name="prices.csv"):
    return SimpleUploadedFile(name, content.encode())


def test_a_corrected_mapping_is_remembered_for_the_provider(company):
    browser = company.browser(company.admin)
    fields = {"kind": "quotes", "provider": "Kartenhaus", "currency": "eur"}
    page = browser.post("/files/", fields | {"file": upload("Karte;Tarif\nH100;2,50\n")}).url
    assert "has no column for" in browser.get(page).text
    browser.post(page, fields | {"column-gpu_type": "Karte", "column-rate": "Tarif"})
    assert not Quote.objects.filter(site__provider__name="Kartenhaus").exists()
    browser.post(f"{page}apply/")
    assert Quote.objects.get(site__provider__name="Kartenhaus").rate == Decimal("2.5")
    browser.post("/files/", fields | {"file": upload("Tarif;Notiz;Karte\n2,40;neu;H100\n")})
    assert Upload.objects.first().report["summary"]["changed"] == 1


def test_a_large_file_waits_for_a_worker_which_may_die_without_losing_it(company):
    api = company.api(company.admin)
    content = SHEET + "".join(f"Provider {number},H100,2,EUR{' ' * 200}\n" for number in range(200))
    created = api.post(
        "/api/v1/uploads/", {"kind": "quotes", "file": upload(content)}, format="multipart"
    ).json()
    path = f"/api/v1/uploads/{created['id']}/"
    assert (created["state"], api.post(f"{path}apply/").status_code) == ("reading", 409)
    assert "<progress" in company.browser(company.admin).get(f"/files/{created['id']}/").text
    Upload.objects.update(heartbeat_at=timezone.now())
    assert not uploads.work_on_next(timezone.now)
    company.clock.shift(LEASE * 2)
    assert uploads.work_on_next(timezone.now)
    assert api.post(f"{path}apply/").json()["state"] == "applying"
    uploads.work_on_next(timezone.now)
    assert (api.get(path).json()["state"], Provider.objects.count()) == ("applied", 201)


def test_each_kind_needs_its_role_and_a_lead_imports_only_for_their_teams(company):
    def send(user, kind):
        file = upload(delimited(TABLES[kind]))
        return company.api(user).post("/api/v1/uploads/", {"kind": kind, "file": file}, format="multipart")

    assert [send(company.planner, kind).status_code for kind in TABLES] == [403, 403, 201, 201]
    assert places(send(company.lead, "jobs").json()["report"]) == [(3, "team"), (4, "team")]
    assert company.api(company.lead).get("/api/v1/uploads/").json()["count"] == 1
    assert company.browser(company.lead).get("/files/quotes/export.csv").status_code == 403


def test_the_command_prints_one_json_document_and_fails_with_a_message(company, tmp_path, capsys):
    (path := tmp_path / "jobs.csv").write_text(delimited(TABLES["jobs"]))
    call_command("import", "jobs", path, "--dry-run", "--json")
    assert (json.loads(capsys.readouterr().out)["rows"], Job.objects.count()) == (3, 0)
    path.write_text(delimited(TABLES["jobs"]).replace("64", "many"))
    with pytest.raises(CommandError, match="row 2, column gpus: “many” cannot be read"):
        call_command("import", "jobs", path)


def test_a_job_that_gpuplan_has_is_edited_in_the_columns_that_the_file_has(company, take):
    job = company.submit(name="tune", checkpointable=True)
    assert take("jobs", "name,team,kind,hours\ntune,language,finetune,90 min")["summary"]["changed"] == 1
    job.refresh_from_db()
    assert (job.work, job.checkpointable, Job.objects.count()) == (192, True, 1)


@pytest.mark.parametrize(
    ("header", "cell", "field", "value"),
    [
        ("Duration in minutes", 90, "hours", 1.5),
        ("Duration (weeks)", 2, "hours", 336),
        ("hours,data size in TB", "1,5", "data_gb", 5000),
    ],
)
def test_a_unit_in_the_header_counts(take, header, cell, field, value):
    assert (
        take("jobs", f"name,team,kind,gpus,{header}\nx,language,training,8,{cell}")["records"][0][field]
        == value
    )


@pytest.mark.parametrize(
    "content",
    [
        "provider,gpu,Price (EUR cents/h)\nNew,H100,240",
        "provider,gpu,Price (EUR/year)\nNew,H100,240",
        "provider,gpu,Price (EUR/h for 8 GPUs)\nNew,H100,24",
        "provider,gpu,price,egress\nNew,H100,2 €,10 EUR/TB",
        "provider,gpu,Price (spot),Price (on demand)\nNew,H100,1 €,3 €",
        "provider,gpu,price\nA,H100,2 €\n\nprovider,gpu,price,purchase\nB,H100,1 €,spot",
        json.dumps(
            {option: [{"provider": "New", "gpu": "H100", "price": "2 €"}] for option in ("on_demand", "spot")}
        ),
    ],
    ids=range(7),
)
def test_what_would_be_misread_is_refused(take, content):
    assert take("quotes", content)["errors"]


def test_a_workbooks_merged_cells_and_currency_formats_count(take):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in (["provider", "gpu", "Price (spot)"], ["New", "H100", 3], [None, "H200", 2.125]):
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    book.active["C2"].number_format, book.active["C3"].number_format = '"$"#,##0.00', "#,##0.00 [$€-407]"
    book.save(file)
    fields = ("provider", "purchase", "price_per_gpu_hour", "currency")
    records = [
        tuple(record[name] for name in fields) for record in take("quotes", file.getvalue())["records"]
    ]
    assert records == [("New", "spot", "3", "USD"), ("New", "spot", "2.125", "EUR")]


def test_inference_and_odd_hours_come_in_again_as_unchanged(company, take):
    rows = ["serve,language,inference,8,5,yes", "train,language,training,8,100 min,no"]
    content = "\n".join(["name,team,kind,gpus,hours,important", *rows])
    take("jobs", content)
    for again in (content, company.browser(company.lead).get("/files/jobs/export.xlsx").content):
        assert take("jobs", again)["summary"]["unchanged"] == 2


def test_an_empty_preemptible_cell_is_the_teams_default_and_later_changes_nothing(company, take):
    company.language.preemptible_by_default = True
    company.language.save()
    sheet = (
        "name,team,kind,gpus,hours,checkpointable,preemptible\n"
        "a,language,training,8,2,yes,\nb,language,training,8,2,yes,no\n"
    )
    assert [record["preemptible"] for record in take("jobs", sheet)["records"]] == [True, False]
    assert take("jobs", sheet)["summary"]["unchanged"] == 2
