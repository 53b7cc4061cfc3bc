"""The node lists, metrics and catalogs of ../shared/cases, judged by its own checker's rules."""

import json
import runpy


def test_inputs_in_the_shapes_that_operators_meet(take, shared):
    folder = shared / "cases"
    checker = runpy.run_path(str(folder / "check_cases.py"))
    cases = json.loads((folder / "expected.json").read_text())
    ours = {name: case for name, case in cases.items() if case["kind"] in ("fleet", "metrics", "quotes")}
    assert len(ours) >= 9
    for name, case in ours.items():
        flags, values = case["args"][::2], case["args"][1::2]
        options = {flag.removeprefix("--"): value for flag, value in zip(flags, values, strict=True)}
        report = take(case["kind"], folder / name, apply=False, **options)
        if report["errors"] and case.get("may_refuse"):
            assert "sinfo -N -O NodeHost:40,Gres:200" in report["errors"][0]["message"], name
            continue
        assert report["errors"] == [], name
        for path, expected in case["expected"].items():
            assert checker["same"](checker["pick"](report, path), expected), (name, path)
