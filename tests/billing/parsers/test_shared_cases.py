"""The invoices of ../shared/cases, judged by its own checker's rules."""

import json
import runpy


def test_invoices_in_the_shapes_that_operators_meet(books, shared):
    folder = shared / "cases"
    checker = runpy.run_path(str(folder / "check_cases.py"))
    cases = json.loads((folder / "expected.json").read_text())
    ours = {name: case for name, case in cases.items() if case["kind"] == "invoice"}
    assert len(ours) >= 9
    for name, case in ours.items():
        flags, values = case["args"][::2], case["args"][1::2]
        options = {flag.removeprefix("--"): value for flag, value in zip(flags, values, strict=True)}
        report = books.take("invoice", folder / name, apply=False, **options)
        assert report["errors"] == [], name
        for path, expected in case["expected"].items():
            assert checker["same"](checker["pick"](report, path), expected), (name, path)


def test_a_split_charge_raises_no_flag(books, shared):
    assert books.flags(books.upload(shared / "cases" / "focus-1.3-split.csv")) == {}
