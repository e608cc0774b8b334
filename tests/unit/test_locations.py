"""No file of a table is passed over in silence, and none may change while it is read."""

import os

import pytest

from cate_spark.errors import DataError
from cate_spark.storage.locations import list_files, require_unchanged


@pytest.fixture
def table(tmp_path):
    for name in ("east/a.csv", "west/b.csv"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("id\n1\n")
    return tmp_path


@pytest.mark.parametrize("pattern", ["", "*", "*/*.csv"])
@pytest.mark.parametrize("target", ["nowhere", "c.csv"], ids=["dangling", "loop"])
def test_a_link_that_cannot_be_followed_is_refused(table, pattern, target):
    (table / "west/c.csv").symlink_to(target)
    with pytest.raises(DataError, match=r"west/c\.csv is a link that cannot be followed"):
        list_files(str(table / pattern))


def test_a_link_to_a_folder_is_followed_unless_it_is_hidden_or_leads_back(table):
    (table / "west/more").symlink_to("../east")
    (table / "west/.up").symlink_to("..")
    (table / "west/.lock").symlink_to("nowhere")
    assert [file.name for file in list_files(str(table / "west"))] == ["b.csv", "more/a.csv"]
    (table / "east/back").symlink_to("../west")
    with pytest.raises(DataError, match="a link to a folder that it is in"):
        list_files(str(table / "west"))


@pytest.mark.parametrize("pattern", ["", "*", "*/*.csv", "**/*.csv", "west", "west/*.csv"])
def test_a_folder_that_may_not_be_listed_is_refused(table, monkeypatch, pattern):
    scandir = os.scandir

    def as_another_user(path):
        """File modes do not bind root."""
        if str(path).endswith("west"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", as_another_user)
    with pytest.raises(DataError, match=r"Cannot list .*west: permission denied"):
        list_files(str(table / pattern))
    assert len(list_files(str(table / "e*/*.csv"))) == 1


@pytest.mark.parametrize("change", ["appended", "replaced", "deleted"])
def test_a_file_that_changed_since_it_was_listed_is_refused(table, change):
    file, listed = table / "west/b.csv", list_files(str(table))
    require_unchanged(str(table), listed)
    if change == "deleted":
        file.unlink()
    else:
        file.write_text("id\n1\n1\n" if change == "appended" else "id\n2\n")
        os.utime(file, (0, 0))
    with pytest.raises(DataError, match=r"west/b\.csv changed during the run"):
        require_unchanged(str(table), listed)
