import pytest
from support import write_rows

from rl_train_slime.data.rows import read_rows
from rl_train_slime.errors import UserError


@pytest.fixture
def folder(tmp_path):
    for name in ("data", "elsewhere"):
        (tmp_path / name).mkdir()
        write_rows(tmp_path / name / "rows.jsonl", [{"prompt": "p", "label": name}])
    return tmp_path / "data"


def test_linked_folders_are_read_once_each(folder):
    for name, target in {"one": "../elsewhere", "two": "../elsewhere", "loop": "."}.items():
        (folder / name).symlink_to(target)
    assert sorted(row.label for row in read_rows("data")) == ["data", "elsewhere"]


def test_a_shard_that_cannot_be_unpacked_is_not_passed_over(folder):
    (folder / "rows.jsonl.zst").write_bytes(b"")
    assert len(read_rows("data")) == 1
    (folder / "more.jsonl.zst").write_bytes(b"")
    with pytest.raises(UserError, match=r"data/more\.jsonl\.zst is packed, but not by gzip or zip"):
        read_rows("data")
