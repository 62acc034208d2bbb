import errno
import os
import stat
import subprocess
import sys

import pytest

from rl_train_slime.files import Draft, write_jsonl, write_text

KILLED_WHILE_WRITING = """
import os, pathlib, signal
from rl_train_slime.files import Draft
draft = Draft(pathlib.Path("new/file"))
draft.write("part")
draft.finish()
os.kill(os.getpid(), signal.SIGKILL)
"""


def unsupported(*_, **__):
    raise OSError(errno.EOPNOTSUPP, "Operation not supported")


@pytest.fixture(params=["unnamed files", "no links", "NFS", "not Linux"])
def any_mount(request, monkeypatch):
    if request.param == "no links":
        monkeypatch.setattr(os, "link", unsupported)
    elif request.param == "NFS":
        real = os.open
        monkeypatch.setattr(os, "open", lambda path, *rest: (unsupported if path.is_dir() else real)(path, *rest))
    elif request.param == "not Linux":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


@pytest.mark.parametrize("name", ["file", "new/folder/file", "x" * 255, "😀" * 63], ids=range(4))
def test_a_draft_appears_only_when_it_is_published(any_mount, tmp_path, name):
    path = tmp_path / name
    with Draft(path) as draft:
        draft.write("é" * 100_000)
        draft.finish()
        assert not path.exists()
        draft.publish()
    assert path.read_text("utf-8") == "é" * 100_000
    assert list(path.parent.iterdir()) == [path]


def test_an_interrupted_write_leaves_only_the_old_file(any_mount, tmp_path):
    def rows():
        yield {"new": 1}
        raise KeyboardInterrupt

    write_text(tmp_path / "file", ["old"])
    with pytest.raises(KeyboardInterrupt):
        write_jsonl(tmp_path / "file", rows())
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_failure_to_publish_leaves_nothing(any_mount, tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(IsADirectoryError):
        write_text(tmp_path / "folder", ["text"])
    assert list(tmp_path.rglob("*")) == [tmp_path / "folder"]


def test_a_new_file_has_the_usual_mode_and_a_private_one_stays_private(any_mount, tmp_path):
    usual, path = tmp_path / "usual", tmp_path / "file"
    usual.touch()
    write_text(path, ["old"])
    assert path.stat().st_mode == usual.stat().st_mode
    path.chmod(0o600)
    write_text(path, ["new"])
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", 0o600)


def test_a_kill_leaves_nothing_where_there_are_unnamed_files(tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_RDWR))
    except (OSError, AttributeError):
        pytest.skip("this mount has no unnamed files")
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING], timeout=60).returncode == -9
    assert not list(tmp_path.iterdir())
