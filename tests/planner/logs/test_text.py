import pytest

from planner.logs.text import plain_text


@pytest.mark.parametrize(
    ("output", "text"),
    [
        ("\x1b[1;31mred\x1b[0m\x1b(B\n", "red\n"),
        ("\x1b]0;title\x07a\x1b]8;;http://x\x1b\\link\x1b]8;;\x1b\\", "alink"),
        ("\x1b]52;c;never ended\nnext\n", "52;c;never ended\nnext\n"),
        ("\r 1%\r 2%\r100%\ndone\r\n", "100%\ndone\n"),
        ("1%\r2%\r", "2%\n"),
        ("a\0b\x08\x9b\u202e\ud800\tc", "ab\tc"),
        ("<b>冷却</b> 🔥\n\n", "<b>冷却</b> 🔥\n\n"),
        (f"gpt_{'a-' * 21}b gp-abcdefgh-7-abc123.{'0f' * 32}", "[redacted] [redacted]"),
    ],
)
def test_output_becomes_plain_text(output, text):
    assert plain_text(output) == text
