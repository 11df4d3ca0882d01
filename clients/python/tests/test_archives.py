import io
import tarfile

import pytest

from berth._archive import unpack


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
