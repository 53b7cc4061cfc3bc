import json
import os
import threading
from dataclasses import replace

import pytest

from fleet.backends import storage
from fleet.backends.errors import NeedsAdmin, Rejected, Unreachable
from fleet.backends.interface import Order, Product
from fleet.backends.locations import clean_location, is_under
from fleet.backends.runner.receipts import Outcome, Receipt
from fleet.backends.runner.runner import marker_name, receipt_name
from fleet.backends.storage import Store, receipt_from

KEY = "gp-abcdefgh-7-first1"
RECEIPT = {"key": KEY, "rank": 0, "outcome": "running", "started_at": 100, "at": 160}


def order_in(root, **changes):
    order = Order(
        KEY, 7, "job", "team", Product("H100", 1, "spot"), 1, "true", 0, f"{root}/state", f"{root}/out"
    )
    return replace(order, **changes)


@pytest.fixture
def root(tmp_path):
    for name in ("state", "out"):
        (tmp_path / "root" / name).mkdir(parents=True)
    return tmp_path / "root"


@pytest.fixture
def store(root):
    return Store([str(root)])


def mark(root, files, rank=0, key=KEY):
    (root / "out" / marker_name(rank)).write_text(json.dumps({"key": key, "rank": rank, "files": files}))


@pytest.mark.parametrize(
    ("text", "normal"),
    [
        (" //shared/./a b// ", "/shared/a b"),
        ("S3://bucket//a/", "s3://bucket/a"),
        ("s3://bucket", "s3://bucket"),
    ],
)
def test_a_location_has_one_normal_form(text, normal):
    assert clean_location(text) == clean_location(normal) == normal


@pytest.mark.parametrize(
    "text",
    [
        *("", "/", "/.", "results", "~/a", "file:///a", "http://127.0.0.1/a", "zip::s3://bucket/a", "/a::b"),
        *("/a/../b", "/a\nb", "/a\0", "/a/*", "/a[0]", "/a/{{b}}", "/a /", "/" + "a" * 800, "/\udc80"),
        *("s3://", "s3:///a", "s3://Bucket/a", "s3://user:word@bucket/a", "s3://bucket/a?versionId=1"),
    ],
)
def test_anything_but_a_plain_folder_or_prefix_is_refused(text):
    with pytest.raises(ValueError, match=r"^[A-Z]"):
        clean_location(text)


def test_under_means_whole_names():
    assert is_under("/a/b", "/a/") and is_under("/a", "/a") and is_under("s3://bucket/a", "s3://bucket")
    assert not any(is_under(location, "/a") for location in ("/ab", "/a/../b", "s3://a/b", ""))
    assert not is_under("s3://bucket-two/a", "s3://bucket")


@pytest.mark.parametrize(
    "change",
    [
        *({"rank": -1}, {"rank": True}, {"outcome": "done"}, {"outcome": []}, {"at": None}, {"at": 10**30}),
        *({"percent": float("nan")}, {"percent": "5"}, {"exit_code": 2**40}, {"message": 5}),
        {"checkpoint_at": 1.5},
    ],
)
def test_a_malformed_receipt_is_none(change):
    assert receipt_from(RECEIPT | change) is None


def test_a_receipts_message_is_made_safe_to_store():
    receipt = receipt_from(RECEIPT | {"message": "a\0\ud800" + "b" * 9999, "percent": 5, "new": 1})
    assert receipt == Receipt(0, Outcome.RUNNING, 100, 160, percent=5.0, message="a  " + "b" * 497)
    assert receipt_from([RECEIPT]) is None


def test_only_this_runs_sound_receipts_are_read(root, store, tmp_path):
    paths = [root / "state" / receipt_name(rank) for rank in range(11)]
    paths[0].write_text(json.dumps(RECEIPT))
    paths[1].write_bytes(b"\xff{")
    paths[2].write_text("[" * 15_000)
    paths[3].write_text(json.dumps(RECEIPT | {"rank": 3}) + " " * 100_000)
    os.mkfifo(paths[4])
    paths[5].mkdir()
    paths[6].write_text(json.dumps(RECEIPT | {"rank": 6, "key": "gp-abcdefgh-7-other1"}))
    paths[7].write_text(json.dumps(RECEIPT))
    (tmp_path / "outside").write_text(json.dumps(RECEIPT | {"rank": 8}))
    paths[8].symlink_to(tmp_path / "outside")
    paths[9].symlink_to(paths[9])
    assert store.receipts(order_in(root, machines=11)) == [Receipt(0, Outcome.RUNNING, 100, 160)]


def test_output_is_whole_only_with_every_marker_and_every_byte(root, store):
    order = order_in(root, machines=2)
    assert "no completion marker of machine 0" in store.missing_output(order)
    mark(root, {"a": 3}, key="gp-abcdefgh-7-other1")
    assert "another run" in store.missing_output(order)
    mark(root, {})
    assert "lists no output" in store.missing_output(order)
    mark(root, {"a": 3})
    assert "a is missing" in store.missing_output(order)
    (root / "out/a").write_text("12")
    assert "2 bytes, not 3" in store.missing_output(order)
    (root / "out/a").write_text("123")
    assert "machine 1" in store.missing_output(order)
    mark(root, {}, rank=1)
    assert store.missing_output(order) == ""


@pytest.mark.parametrize(
    "files", [["a"], {"../state/a": 3}, {"link": 3}, {"a\0": 3}, {"a" * 999: 3}, {"a": None}]
)
def test_a_marker_cannot_vouch_for_files_elsewhere(root, store, tmp_path, files):
    for path in (root / "state/a", tmp_path / "outside"):
        path.write_text("123")
    (root / "out/link").symlink_to(tmp_path / "outside")
    mark(root, files)
    assert store.missing_output(order_in(root))


def test_locations_outside_the_roots_are_refused(root, store, tmp_path):
    (root / "link").symlink_to(tmp_path)
    for place in (tmp_path, root / "link", root / "..", "s3://bucket"):
        for call in (store.receipts, store.missing_output, store.ask_to_stop):
            with pytest.raises(Rejected):
                call(order_in(place))
    assert [path.name for path in tmp_path.iterdir()] == ["root"]


def test_a_root_may_itself_be_a_link(root, tmp_path):
    (tmp_path / "link").symlink_to(root)
    Store([f"{tmp_path}/link"]).check(f"{tmp_path}/link")
    assert sorted(path.name for path in root.iterdir()) == ["out", "state"]


def test_asking_to_stop_writes_through_no_link(root, store, tmp_path):
    (root / "state/stop").symlink_to(tmp_path / "outside")
    store.ask_to_stop(order_in(root))
    assert (root / "state/stop").is_file() and not (tmp_path / "outside").exists()


def test_a_root_that_is_absent_or_unmounted_is_not_an_empty_one(root, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "FSTAB", tmp_path / "fstab")
    storage.FSTAB.write_text(f"# shares\nfiler:/share {root} nfs defaults 0 0\n")
    for place in (root, tmp_path / "absent"):
        store = Store([str(place)])
        for call in (store.receipts, store.missing_output, store.ask_to_stop):
            with pytest.raises(Unreachable, match="not mounted"):
                call(order_in(place))
    assert not (tmp_path / "absent").exists()


def test_a_hung_mount_is_unreachable(root, store, monkeypatch):
    back = threading.Event()
    monkeypatch.setattr(storage, "TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(storage, "_is_mounted", lambda root: not back.wait(5))
    with pytest.raises(Unreachable, match="did not answer"):
        store.receipts(order_in(root))
    back.set()


def test_s3_that_does_not_answer_is_unreachable():
    with pytest.raises(Unreachable):
        Store(["s3://bucket"]).missing_output(order_in("s3://bucket"))


def test_s3_without_its_library_needs_an_admin(monkeypatch):
    def missing(*args, **options):
        raise ImportError("Install s3fs to access S3")

    monkeypatch.setattr(storage.fsspec, "filesystem", missing)
    with pytest.raises(NeedsAdmin, match="s3fs"):
        Store(["s3://bucket"]).check("s3://bucket")
