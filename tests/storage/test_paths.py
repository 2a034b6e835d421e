import errno
import os
import tempfile

import pytest

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.storage.paths import check_writable


def test_missing_folders_are_made_and_nothing_is_left_in_them(tmp_path):
    check_writable(tmp_path / "a" / "b", "--export", folder=True)
    check_writable(tmp_path / "c" / "report.html", "--out", folder=False)
    made = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*")}
    assert made == {"a", "a/b", "c"}


@pytest.mark.parametrize(
    ("name", "folder", "message"),
    [
        ("file", True, "is a file"),
        (".", False, "is a folder"),
        ("file/report.html", False, "Not a directory"),
        ("file/a/b", True, "Not a directory"),
        ("x" * 300, False, "too long"),
    ],
)
def test_a_place_that_cannot_take_the_output_is_refused(tmp_path, name, folder, message):
    (tmp_path / "file").write_text("kept")
    with pytest.raises(TcrError, match=f"^--out .*{message}"):
        check_writable(tmp_path / name, "--out", folder=folder)
    assert (tmp_path / "file").read_text() == "kept"


def test_a_full_disk_is_refused(tmp_path, monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(TcrError, match="No space left"):
        check_writable(tmp_path, "--out", folder=True)
