"""Text is read as it was written, however short or long the file is."""

import codecs
from itertools import product

import pytest

from core.imports import unpacking
from core.imports.errors import Unreadable
from core.imports.unpacking import MB, UnpackedFile

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
HEADERS = [
    "gpu;price",
    "kind,team",
    "provider,gpu_type,price",
    "Währung;Betrag;Datum",
    "Größe;Name;Team",
    "GPU;Preis (€/h)",
    "Angebot für März\n\nAnbieter;GPU;Preis",
    '"Provider","GPU","Price"',
    "start\tamount\tdescription",
    ";;;\r\nGPU;Preis",
    "#,$,%",
    "### Export ###\r\nGPU;Preis",
]
CELLS = ["plain", "München", "é", "€2", "£2", "1\xa0234,50\xa0€", "“x” – y", "8×H100"]


def read(tmp_path, content):
    (path := tmp_path / "file").write_bytes(content)
    return UnpackedFile("file", path).whole_text()


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_short_files(tmp_path, encoding):
    for header, cell, ending in product(HEADERS, CELLS, ["", "\r\n", ";8\nMünchen;16\n"]):
        text = f"{header}\r\nH100;{cell}{ending}"
        assert read(tmp_path, text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("position", [MB - 1, 3 * MB + 5])
def test_the_first_umlaut_may_come_late(tmp_path, monkeypatch, encoding, position):
    monkeypatch.setattr(unpacking, "DETECTION_BYTES", 2 * MB)
    text = ("site,gpus\n" * MB)[:position] + "ü,8\n" + "Köln,8\n" * 200_000
    assert read(tmp_path, text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("shift", ["", "x"])
def test_a_character_may_straddle_the_bytes_that_tell_the_encoding(tmp_path, monkeypatch, encoding, shift):
    monkeypatch.setattr(unpacking, "DETECTION_BYTES", 64)
    text = f"site,gpu_type,gpus\n{shift}{'ü' * 100}\n"
    assert read(tmp_path, text.encode(encoding)) == text


@pytest.mark.parametrize("cell", ["„groß“", "«\xa0été\xa0»", "CAFÉ’S", "8×\xa0H100", "€2;€3;€4"])
def test_windows_1252_that_resembles_utf_8(tmp_path, cell):
    text = f"provider;gpu_type;note\r\nKöln Cloud;H100;{cell}\r\n"
    assert read(tmp_path, text.encode("cp1252")) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_file_may_begin_with_a_rule(tmp_path, encoding):
    for width in (16, 17):
        text = f"{'-' * width}\r\nOrt;GPUs\r\nKöln;8\r\n"
        assert read(tmp_path, text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_utf_16_that_resembles_utf_8(tmp_path, encoding):
    text = "site,gpu_type,gpus\n范围 서울,H100,8\n"
    assert read(tmp_path, text.encode(encoding)) == text


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("name", ["München", "€2", "“Nord”", "Москва", "東京", "Łódź"])
@pytest.mark.parametrize("stray", [b"\xf6", b"\xc3", b"\x81", b"\xff\xa0"])
@pytest.mark.parametrize("line", [1, 2, 3, 4])
def test_a_stray_byte_in_utf_8_is_refused_by_its_line(tmp_path, mark, name, stray, line):
    lines = [each.encode() for each in ("site,gpus", "West,8", f"{name},8", "East,8")]
    lines[line - 1] = lines[line - 1].replace(b",", stray + b",")
    with pytest.raises(Unreadable, match=f"Line {line} of file .* Save it as UTF-8"):
        read(tmp_path, mark + b"\r\n".join(lines))


@pytest.mark.parametrize(
    ("first", "last", "line"),
    [(b"K\xf6ln", "München".encode(), "2"), ("München".encode(), b"K\xf6ln", "200,003")],
)
def test_a_stray_byte_is_found_in_a_long_file(tmp_path, monkeypatch, first, last, line):
    monkeypatch.setattr(unpacking, "DETECTION_BYTES", 64)
    with pytest.raises(Unreadable, match=f"Line {line} of"):
        read(tmp_path, b"site,gpu_type,gpus\n" + first + b",H100,8\n" + b"West,H100,8\n" * 200_000 + last)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_stray_byte_after_utf_8_text_is_refused_and_garbles_no_name(take, encoding):
    content = "site,gpu_type,gpus\nMünchen,H100,8\n".encode(encoding) + b"K\xf6ln,H100,8\n"
    report = take("fleet", content)
    assert "Save it as UTF-8" in report["errors"][0]["message"]
    assert not report["applied"]
