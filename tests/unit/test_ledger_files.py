"""Crashes, full disks, and damaged, lost or restored files: each night is refused or right, and has a repair."""

import errno
import itertools
import json
import os
import shutil
from datetime import date
from decimal import Decimal
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cate_spark.cli import main
from cate_spark.errors import ConfigError, DataError
from cate_spark.ledger.ledger import Ledger
from cate_spark.ledger.runs import PublishedRun
from cate_spark.storage.folder import Folder
from tests.nights import Output
from tests.simulation import crashing

BASKET = Decimal("6.70")  # all that one record orders


@pytest.fixture
def output(tmp_path):
    return Output(tmp_path / "runs")


@pytest.fixture
def rebuild(output, capsys):
    def run(*flags, expect=0):
        code = main(["rebuild", "--output", output.folder, *flags])
        printed = "".join(capsys.readouterr())
        assert code == expect, printed
        return printed

    return run


def emptied(file):
    file.write_bytes(b"")


def halved(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def copied(file):
    shutil.copy(file, f"{file}.bak")


def swapped(file):
    shutil.copy(min(file.parent.iterdir()), file)


def edited(file):
    file.write_text(json.dumps(json.loads(file.read_text()) | {"spent_on_date": 0}))


def linked_to_nothing(file):
    file.unlink()
    file.symlink_to("nowhere")


@pytest.mark.parametrize(
    ("pattern", "harm"),
    [
        *(("*.state/*", harm) for harm in (emptied, halved, Path.unlink, copied, swapped, linked_to_nothing)),
        *(("*.json", harm) for harm in (emptied, halved, Path.unlink, edited)),
        ("*.state", shutil.rmtree),
        ("../_ledger", shutil.rmtree),
    ],
)
def test_a_damaged_ledger_is_refused_and_the_rebuild_forgets_nothing(output, rebuild, pattern, harm):
    output.night("a", [1, 2], cap=30)
    output.night("b", [1, 2, 3, 4], cap=30, buckets=2)
    harm(max(output.ledger.glob(pattern)))
    with pytest.raises(DataError, match="cate-spark rebuild --output"):
        output.night("c", range(1, 7), cap=30)
    assert not (output.folder / "c").exists()

    rebuild()
    assert output.night("c", range(1, 7), cap=30).actions == {"pending": 12, "deferred": 6}


@pytest.mark.parametrize("always_read", [0, 100])
def test_a_restored_backup_is_behind_the_published_runs(output, rebuild, tmp_path, monkeypatch, always_read):
    monkeypatch.setattr("cate_spark.ledger.ledger._MOST_RUNS_ALWAYS_READ", always_read)
    output.night("a", [1])
    shutil.copytree(output.ledger, tmp_path / "backup")
    output.night("b", [1, 2], on=1, cap=10)
    shutil.rmtree(output.ledger)
    shutil.copytree(tmp_path / "backup", output.ledger)
    shutil.rmtree(output.folder / "a")  # archived
    with pytest.raises(DataError, match="The published run 'b' of 2020-01-02 is ahead of the ledger"):
        output.night("c", [1, 2, 3], on=1, cap=10)

    assert "the state after the run 'a'" in rebuild()
    assert output.night("c", [1, 2, 3], on=1, cap=10).actions == {"pending": 6, "deferred": 3}


def test_a_restored_backup_is_behind_a_run_that_took_an_old_name(output, tmp_path):
    output.night("odd", [1], on=1)
    output.night("even", [2], on=2)
    shutil.copytree(output.ledger, tmp_path / "backup")
    shutil.rmtree(output.folder / "odd")
    output.night("odd", [3], on=3)
    shutil.rmtree(output.ledger)
    shutil.copytree(tmp_path / "backup", output.ledger)
    with pytest.raises(DataError, match="'odd' of 2020-01-04 is ahead"):
        output.night("next", [3], on=4)


def test_a_long_history_is_not_read_every_night(output, monkeypatch):
    monkeypatch.setattr("cate_spark.ledger.ledger._MOST_RUNS_ALWAYS_READ", 0)
    for run_id in "abc":
        output.night(run_id, [1])
    with mock.patch.object(PublishedRun, "read", wraps=PublishedRun.read) as read:
        output.night("d", [1])
    assert [str(call.args[0]) for call in read.call_args_list] == [str(output.folder / "c")]


def test_a_run_that_lost_its_manifest_still_shows_that_the_ledger_is_behind(output, rebuild):
    output.night("a", [1])
    (output.folder / "a/manifest.json").unlink()
    shutil.rmtree(output.ledger)
    with pytest.raises(DataError, match="ahead of the ledger"):
        output.night("b", [1])

    assert "The run 'a' is incomplete" in rebuild(expect=3)
    rebuild("--allow-missing-runs")
    assert output.night("b", [1]).actions == {"pending": 3}


@pytest.mark.parametrize("commits_are_lost", [False, True])
def test_a_rebuild_does_not_pass_over_a_missing_run_unless_told_to(output, rebuild, commits_are_lost):
    for run_id, ids in {"a": [0], "b": [0, 1], "c": [0, 1, 2]}.items():
        output.night(run_id, ids)
    shutil.rmtree(output.folder / "b")
    for folder in [output.ledger] if commits_are_lost else output.ledger.glob("*.state"):
        shutil.rmtree(folder)
    assert "missing." in rebuild(expect=3)
    assert "missing." in rebuild("--allow-missing-runs")
    assert {row["id"] for row in output.night("d", range(3)).orders} == {1}


def test_copies_of_runs_and_other_files_in_the_output_are_harmless(output, rebuild):
    output.night("a", [1], cap=14)
    shutil.copytree(output.folder / "a", output.folder / "a.bak")
    (output.folder / "notes.txt").write_text("")
    copied(output.ledger / "00000001.json")
    assert output.night("b", [1], cap=14).actions == {"pending": 3}
    shutil.rmtree(output.ledger)
    rebuild()
    assert output.night("c", [1, 2], cap=14).actions == {"pending": 3, "order": 3}


def test_a_rebuild_in_parts_finds_the_orders_of_events_that_have_no_id(output, rebuild, monkeypatch):
    monkeypatch.setattr("cate_spark.ledger.replay._ROWS_PER_BUCKET", 10)
    hits = [(row["order_id"], "hit", 1) for row in output.night("a", range(8)).orders]
    output.night("b", [], on=1, responses=hits)
    # As when an absent record's id does not fit that night's type.
    events = pq.read_table(file := output.folder / "b/ledger/part-00000.parquet")
    pq.write_table(events.set_column(0, "id", pa.nulls(len(events), pa.int64())), file)
    for folder in (output.ledger, *output.folder.glob("*/_state")):  # a run of format 2 has only its tables
        shutil.rmtree(folder)
    rebuild()
    assert len(list(output.ledger.glob("*.state/*"))) == 5
    assert output.night("c", range(8), on=5).actions == {"missing": 24}


def test_a_rebuild_of_the_wrong_folder_makes_nothing(output, rebuild):
    assert "no published run" in rebuild(expect=3)
    assert not output.folder.exists()


@pytest.mark.parametrize("lost", ["manifest.json", "plans/part-00000.parquet"])
def test_a_run_that_has_lost_a_file_is_not_overwritten(output, lost):
    output.night("a", [1])
    (output.folder / "a" / lost).unlink()
    before = {path: path.read_bytes() for path in output.folder.rglob("*.*") if path.is_file()}
    with pytest.raises(DataError, match="is incomplete"):
        output.night("a", [1])
    assert {path: path.read_bytes() for path in before} == before
    assert output.night("a2", [1]).actions == {"pending": 3}


def test_repeating_a_deleted_run_says_where_its_orders_are(output):
    output.night("a", [1])
    shutil.rmtree(output.folder / "a")
    again = output.night("a", [1])
    assert again.actions == {"pending": 3}
    assert "its folder is gone" in again.warnings


def test_a_kill_at_any_step_books_the_run_exactly_once(tmp_path):
    first = Output(tmp_path / "first")
    first.night("a", [1])
    for steps in itertools.count(1):
        output = Output(shutil.copytree(first.folder, tmp_path / str(steps)))
        with crashing(after=steps):
            output.night("b", [1, 2])
        finished = not any(output.ledger.glob("*.work")) and (output.folder / "b").exists()
        assert {row["id"] for row in output.night("b", [1, 2]).orders} == {2}
        last = output.night("c", [1, 2])
        assert (last.actions, last.warnings) == ({"pending": 6}, "")
        assert Decimal(last.manifest["spend"]["earlier_on_this_date"]) == 2 * BASKET
        assert [path.suffix for path in output.ledger.iterdir() if path.is_dir()] == [".state"] * 2
        if finished:
            break
    assert steps > 10


def cut_short(output, run_id, records, moved):
    """Commits, and dies with that many of the run's files in place."""
    move_to = Folder.move_to

    def move_some(source, target, names):
        move_to(source, target, list(names)[:moved])
        raise KeyboardInterrupt

    with mock.patch.object(Folder, "move_to", move_some), pytest.raises(KeyboardInterrupt):
        output.night(run_id, records)


def test_the_next_night_publishes_a_run_that_was_cut_short_and_says_so_once(output):
    cut_short(output, "a", [1], moved=0)
    with pytest.raises(ConfigError):  # a night that fails does not use the notice up
        output.night("b", [1], on=20_000)
    assert "'a' was cut short" in output.night("b", [1], on=1).warnings
    assert len(output.run("a").orders) == 3
    assert output.night("c", [1], on=1).warnings == ""


def test_a_lost_receipt_asks_for_no_orders_to_be_sent_again(output):
    output.night("a", [1])
    (output.ledger / "00000001.published").unlink()
    assert output.night("b", [1]).warnings == ""


@pytest.mark.parametrize("earlier_runs", [0, 1])
def test_a_half_published_folder_that_is_deleted_is_refused_and_redone(output, rebuild, earlier_runs):
    if earlier_runs:
        output.night("a", [1])
    cut_short(output, "b", [2], moved=2)
    shutil.rmtree(output.folder / "b")
    with pytest.raises(DataError, match=r"cut short after its commit, and .* is gone"):
        output.night("b", [2])
    assert not (output.folder / "b/manifest.json").exists()

    assert "withdrawn" in rebuild()
    assert output.night("b", [2], cap=(1 + earlier_runs) * BASKET).actions == {"order": 3}


@pytest.mark.parametrize("file", ["content-", "wanted-", "00000002.json", "00000002.published"])
@pytest.mark.parametrize("is_written", [False, True], ids=["full disk", "lost reply"])
def test_after_a_write_fails_during_the_commit_the_retry_succeeds(output, file, is_written):
    output.night("a", [1])
    write = Folder.write

    def fail(folder, name, data):
        if is_written or file not in name:
            write(folder, name, data)
        if file in name:
            raise OSError(errno.ENOSPC, "No space left on device")

    with mock.patch.object(Folder, "write", fail), pytest.raises(OSError, match="No space"):
        output.night("b", [1, 2])
    if (file, is_written) == ("content-", False):  # nothing can commit it, so its space is freed
        assert not list(output.ledger.glob("00000002-*"))
    assert output.night("b", [1, 2]).actions == {"pending": 3, "order": 3}
    assert output.night("c", [1, 2]).actions == {"pending": 6}


def test_a_commit_that_stalls_while_it_is_written_is_not_taken_for_damaged(output):
    write = Folder.write

    def stall(folder, name, data):
        if name == "00000001.json":
            with mock.patch.object(Folder, "write", write):
                assert output.night("b", [1]).actions == {"pending": 3}
        write(folder, name, data)

    with mock.patch.object(Folder, "write", stall):
        assert output.night("a", [1]).actions == {"order": 3}
    assert output.night("c", [1]).actions == {"pending": 3}


def test_every_file_that_a_commit_names_is_on_the_disk_before_it(output, monkeypatch):
    synced, before_the_commit = set(), set()

    def fsync(descriptor):
        if not any(output.ledger.glob("*.json*")):
            before_the_commit.add(os.fstat(descriptor).st_ino)
        synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    output.night("a", [1])
    named = [
        *output.folder.glob("a/**/*.*"),
        *output.ledger.glob("*.state"),
        *output.ledger.glob("*.state/*"),
    ]
    assert len(named) == 11
    assert {path.stat().st_ino for path in named} <= before_the_commit
    assert {path.stat().st_ino for path in output.folder.rglob("*")} <= synced


@pytest.mark.parametrize("make", [Path.touch, lambda path: path.symlink_to("nowhere")], ids=["file", "link"])
def test_what_has_the_name_of_the_run_is_refused_before_the_commit(output, make):
    output.folder.mkdir()
    make(output.folder / "a")
    with pytest.raises(DataError, match="is in the way"):
        output.night("a", [1])
    (output.folder / "a").unlink()
    assert output.night("a", [1]).actions == {"order": 3}


@pytest.mark.parametrize("run_id", ["..", "../x", "_ledger", "a/b"])
def test_a_run_id_names_one_visible_folder(output, run_id):
    output.night(run_id, [1])
    (folder,) = (path for path in output.folder.iterdir() if path.name != "_ledger")
    assert (folder / "manifest.json").exists()
    assert folder.name[0] not in "._"


def test_a_date_may_be_31_days_past_today_or_the_latest_run(output):
    today = (date.today() - date(2020, 1, 1)).days
    output.night("a", [1], on=today + 31)
    with pytest.raises(ConfigError, match="--allow-future-date"):
        output.night("b", [1], on=today + 63)
    assert output.night("b", [1], on=today + 62).manifest["run_number"] == 2


def test_a_run_with_a_wrong_date_can_be_taken_back(output, rebuild, tmp_path):
    output.night("a", [1])
    with mock.patch.object(Ledger, "require_date"):
        output.night("wrong", [1], on=20_000)
    with pytest.raises(DataError, match="has reached 2074"):
        output.night("b", [1], on=1)

    for path in [output.folder / "wrong", *output.ledger.glob("00000002*")]:
        shutil.move(path, tmp_path)
    rebuild()
    assert output.night("b", [1], on=1).actions == {"pending": 3}
