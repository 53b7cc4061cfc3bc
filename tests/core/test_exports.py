from core.exports import csv_response


def test_exported_text_cannot_become_a_formula():
    lines = csv_response("x.csv", ["a"], [["=1+1"], [" @x"], [-3]]).text.splitlines()
    assert lines[1:] == ["'=1+1", "' @x", "-3"]
