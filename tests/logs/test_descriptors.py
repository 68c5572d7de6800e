import os

import pytest

from gpumond.logs.disk.descriptors import HeldFile


@pytest.mark.parametrize("name", ["theirs", "ours"])
@pytest.mark.parametrize("use", [HeldFile.descriptor, HeldFile.close])
def test_a_number_that_now_stands_for_the_programs_file_is_left_alone(tmp_path, name, use):
    (tmp_path / "ours").touch()
    held = HeldFile(tmp_path / "ours", os.O_WRONLY)
    with (tmp_path / name).open("wb") as theirs:
        number = os.dup2(theirs.fileno(), held.descriptor())
    assert use(held) != number
    held.close()
    os.write(number, b"mine")
    os.close(number)
    assert (tmp_path / name).read_bytes() == b"mine"
