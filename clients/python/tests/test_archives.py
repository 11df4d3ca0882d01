import io
import os
import tarfile
from pathlib import Path

import pytest

from berth._archive import pack, unpack


@pytest.mark.parametrize("name", ["top/../escaped", "top/door/escaped", "beside"])
def test_an_archive_cannot_write_outside_its_folder(name, tmp_path):
    folder, archive = tmp_path / "folder", tmp_path / "archive"
    folder.mkdir()
    (folder / "door").symlink_to(tmp_path)
    top = tarfile.TarInfo("top")
    top.type = tarfile.DIRTYPE
    with tarfile.open(archive, "w") as tar:
        tar.addfile(top)
        tar.addfile(tarfile.TarInfo(name), io.BytesIO())
    with pytest.raises((tarfile.FilterError, ValueError)):
        unpack(archive, folder)
    assert sorted(tmp_path.iterdir()) == [archive, folder]


def test_a_file_that_changes_while_it_is_packed_does_not_affect_others(
    tmp_path, monkeypatch, caplog
):
    folder, real_open = tmp_path / "folder", Path.open
    folder.mkdir()
    for name in ["grows", "locked", "shrinks", "vanishes", "z"]:
        (folder / name).write_text("text")
    os.mkfifo(folder / "pipe")

    def open_after_a_change(path, mode):
        if path.name == "locked":
            raise PermissionError(13, "Permission denied")
        if path.name == "vanishes":
            path.unlink()
        if size := {"grows": 9000, "shrinks": 2}.get(path.name):
            os.truncate(path, size)
        return real_open(path, mode)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_after_a_change)
        errors = pack(folder, tmp_path / "archive")
    assert [type(error) for error in errors] == [PermissionError]
    with tarfile.open(tmp_path / "archive") as tar:
        files = {member.name: tar.extractfile(member).read() for member in tar}
    assert files == {"grows": b"text", "shrinks": b"te", "z": b"text"}
    named = [Path(message.split()[0]).name for message in caplog.messages]
    assert named == ["grows", "locked", "pipe", "shrinks", "vanishes"]


def test_a_file_that_cannot_be_unpacked_whole_leaves_the_old_one(tmp_path, monkeypatch):
    folder, archive = tmp_path / "folder", tmp_path / "archive"
    folder.mkdir()
    (folder / "file").write_text("new")
    with tarfile.open(archive, "w") as tar:
        tar.add(folder, "top")
    (folder / "file").write_text("old")

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(tarfile, "copyfileobj", full_disk)
    with pytest.raises(OSError, match="No space"):
        unpack(archive, folder)
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"file": "old"}
