import errno
import io
import os
from pathlib import PurePath

import pytest

from gpumond.logs import layout, writer
from gpumond.logs.disk.directories import check_writable, make_directory
from gpumond.logs.entries import Entry, Header, Record, Run, Text
from gpumond.logs.reader import read_file, read_header, read_run
from gpumond.logs.writer import Rotation, RunWriter
from gpumond.model.errors import GpumondError
from tests.support.logs import accumulate, points, texts

RUN = Run(PurePath("gpu_0"), Header("gpu", "node", 0, "GPU-a", "H200", "nvml", 5.0))
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root to act for another user")


def entry(step, wall_time=None, **more):
    return Entry(step, 1e9 + step if wall_time is None else wall_time, {"x": step / 2}, **more)


def files(logdir):
    return layout.event_files(logdir / RUN.path)


def test_tensorboard_reads_the_same_as_from_summary_writer(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    ours = RunWriter(tmp_path)
    with SummaryWriter(tmp_path / "theirs") as theirs:
        for step, value in [(0, 0.1), (1, -3e20), (2**40, float("inf"))]:
            ours.write(RUN, Entry(step, 1e9 + 0.25, {"a": value, "b/é": 7}))
            theirs.add_scalar("a", value, step, walltime=1e9 + 0.25)
            theirs.add_scalar("b/é", 7, step, walltime=1e9 + 0.25)
    read, expected = accumulate(tmp_path / "gpu_0"), accumulate(tmp_path / "theirs")
    assert read.Tags()["scalars"] == expected.Tags()["scalars"] == ["a", "b/é"]
    assert read.file_version == expected.file_version
    for tag in ("a", "b/é"):
        assert read.Scalars(tag) == expected.Scalars(tag)


def test_an_entry_is_on_disk_as_soon_as_it_is_written(tmp_path):
    log = RunWriter(tmp_path)
    for step in range(3):
        log.write(RUN, entry(step))
        assert points(tmp_path / "gpu_0")["x"][-1] == (step, step / 2)


@pytest.mark.parametrize("data", [{"a": 1}, {"long": ["é\udc80"] * 500}], ids=["plain", "packed"])
def test_records_and_the_header_come_back(tmp_path, data):
    RunWriter(tmp_path).write(RUN, entry(4, notes=[Record("kind", data)]))
    (path,) = files(tmp_path)
    assert read_header(path) == RUN.header
    assert [e.records("kind") for e in read_file(path)] == [[data]]


def test_text_that_is_not_utf8_is_mended(tmp_path):
    RunWriter(tmp_path).write(RUN, entry(0, notes=[Text("note", "a\udc80b")]))
    assert texts(tmp_path / "gpu_0", "note") == ["a?b"]


def test_standing_notes_are_written_when_they_change_and_in_each_file(tmp_path):
    log, old, new = RunWriter(tmp_path), Record("s", {"v": 1}), Record("s", {"v": 2})
    for step, note in enumerate([old, old, new, new]):
        log.write(RUN, entry(step, standing=[note]))
    log.close()
    log.write(RUN, entry(4, standing=[new]))
    written = [e.records("s") for e in read_run(tmp_path / "gpu_0")]
    assert written == [[{"v": 1}], [], [{"v": 2}], [], [{"v": 2}]]


def test_each_start_opens_a_later_file_though_the_clock_was_set_back(tmp_path):
    for step, wall_time in enumerate([2e9, 2e9, 1e9]):
        RunWriter(tmp_path).write(RUN, entry(step, wall_time))
    assert [[e.step for e in read_file(path)] for path in files(tmp_path)] == [[0], [1], [2]]


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 10)])
def test_a_deleted_or_truncated_file_is_not_written_to(tmp_path, harm):
    log = RunWriter(tmp_path)
    log.write(RUN, entry(0))
    harm(files(tmp_path)[0])
    log.write(RUN, entry(1))
    assert [e.step for e in read_run(tmp_path / "gpu_0")] == [1]
    assert log.has_lost_file


def test_an_entry_is_written_once_though_its_file_cannot_be_kept_open(tmp_path, monkeypatch):
    def refuse(self):
        raise OSError(errno.EMFILE, "Too many open files")

    log = RunWriter(tmp_path)
    with monkeypatch.context() as lacking:
        lacking.setattr(writer.HeldFile, "descriptor", refuse)
        log.write(RUN, entry(0))
    log.write(RUN, entry(1))
    assert [[e.step for e in read_file(path)] for path in files(tmp_path)] == [[0, 1]]


def test_a_full_disk_leaves_no_litter_and_nothing_follows_a_torn_record(tmp_path, monkeypatch):
    full = False

    class FillingFile(io.FileIO):
        def write(self, data):
            if full and len(data) <= 5:
                raise OSError(errno.ENOSPC, "full")
            return super().write(data[:-5] if full else data)

    monkeypatch.setattr(writer.io, "FileIO", FillingFile)
    log = RunWriter(tmp_path)
    log.write(RUN, entry(0))
    full = True
    for _ in range(3):
        with pytest.raises(OSError, match="full"):
            log.write(RUN, entry(1))
    assert len(os.listdir(tmp_path / "gpu_0")) == 1
    full = False
    log.write(RUN, entry(1))
    assert len(files(tmp_path)) == 2
    assert points(tmp_path / "gpu_0")["x"] == [(0, 0), (1, 0.5)]


@pytest.mark.parametrize("rotation", [Rotation(max_bytes=600), Rotation(max_age_s=10)])
def test_files_rotate_and_lose_nothing(tmp_path, rotation):
    log = RunWriter(tmp_path, rotation=rotation)
    for step in range(50):
        log.write(RUN, entry(step))
    assert 3 < len(files(tmp_path)) < 20
    assert [step for step, _ in points(tmp_path / "gpu_0")["x"]] == list(range(50))


def test_a_new_header_opens_a_new_file(tmp_path):
    log, other = RunWriter(tmp_path), Run(RUN.path, Header("gpu", "node", source="smi"))
    log.write(RUN, entry(0))
    log.write(other, entry(1))
    assert [read_header(path).source for path in files(tmp_path)] == ["nvml", "smi"]


def test_a_planted_draft_is_not_written_through(tmp_path):
    (tmp_path / "gpu_0").mkdir()
    (tmp_path / "victim").write_text("mine")
    (tmp_path / "gpu_0/.opening").symlink_to(tmp_path / "victim")
    RunWriter(tmp_path).write(RUN, entry(0))
    assert (tmp_path / "victim").read_text() == "mine"
    assert len(files(tmp_path)) == 1


@as_root
@pytest.mark.parametrize("plant", [lambda path: path.symlink_to("elsewhere"), os.mkdir])
def test_what_another_user_planted_is_refused(tmp_path, plant):
    (tmp_path / "elsewhere").mkdir()
    tmp_path.chmod(0o1777)
    plant(tmp_path / "gpu_0")
    os.lchown(tmp_path / "gpu_0", 12345, 12345)
    with pytest.raises(PermissionError, match="another user"):
        RunWriter(tmp_path).write(RUN, entry(0))
    assert not os.listdir(tmp_path / "gpu_0")


def test_a_link_of_ones_own_is_followed(tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "jobs").symlink_to("scratch")
    make_directory(tmp_path, PurePath("jobs/a"))
    assert (tmp_path / "scratch/a").is_dir()


def test_checking_a_log_directory_creates_nothing(tmp_path):
    assert check_writable(tmp_path / "a/b") == tmp_path
    (tmp_path / "file").touch()
    with pytest.raises(GpumondError, match="file is not a directory"):
        check_writable(tmp_path / "file/runs")
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize("text", ["a/b", "..", "x.tfevents.y", "", "é" * 300, "a\0\n\udc80"])
def test_names_that_we_make_are_safe(tmp_path, text):
    name = layout.safe_name(text)
    (tmp_path / name).mkdir()
    assert os.listdir(tmp_path) == [name]
    assert "tfevents" not in name


def test_the_log_directory_takes_home_and_host(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(layout, "host_name", lambda: "node7")
    assert layout.resolve_logdir("~/my logs/{host}") == tmp_path / "my logs/node7"
