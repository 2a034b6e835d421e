import errno
from pathlib import Path

import pytest

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.storage.file_sets import MANIFEST, replace_files


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != MANIFEST}


def test_the_last_set_goes_and_the_users_files_stay(tmp_path):
    (tmp_path / "notes.csv").write_bytes(b"notes")
    replace_files(tmp_path, dict.fromkeys(["stale.csv", "edited.csv", "again.csv"], b"1"))
    (tmp_path / "edited.csv").write_bytes(b"edited")
    replace_files(tmp_path, {"again.csv": b"2"})
    assert contents(tmp_path) == {"notes.csv": b"notes", "edited.csv": b"edited", "again.csv": b"2"}


def test_a_set_with_no_list_is_known_by_its_names(tmp_path):
    for name in ("table-1.csv", "notes.csv"):
        (tmp_path / name).write_bytes(b"1")
    replace_files(tmp_path, {"new.csv": b"2"}, unlisted=["table-*.csv"])
    assert contents(tmp_path) == {"notes.csv": b"1", "new.csv": b"2"}


def test_a_full_disk_leaves_the_last_set_whole(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    replace_files(tmp_path, {"a.csv": b"1"})
    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(TcrError, match="No space left"):
        replace_files(tmp_path, {"b.csv": b"2"})
    assert contents(tmp_path) == {"a.csv": b"1"}
