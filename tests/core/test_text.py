from core import text


def test_a_gap_is_never_rounded_down():
    assert text.gap_percent(0.0201) == "2.1\u202f%"
