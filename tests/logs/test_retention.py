import math
import os

import pytest

from gpumond.logs import layout
from gpumond.logs.retention import Retention
from gpumond.logs.writer import Rotation

DAY, NOW = 86_400, 2e9


def make(directory, *ages_d, host=None):
    directory.mkdir(parents=True, exist_ok=True)
    for age_d in ages_d:
        when = NOW - age_d * DAY
        path = directory / layout.next_event_file([], when, host or layout.host_name())
        path.write_bytes(bytes(100))
        os.utime(path, (when, when))


def ages(directory):
    return [round((NOW - path.stat().st_mtime) / DAY) for path in layout.event_files(directory)]


def test_old_files_go_but_never_a_runs_newest_two(tmp_path):
    make(tmp_path / "gpu_0", 50, 31, 29, 1, 0)
    make(tmp_path / "host", 70, 60, 50)
    Retention(keep_s=30 * DAY).apply(tmp_path, NOW)
    assert ages(tmp_path / "gpu_0") == [29, 1, 0]
    assert ages(tmp_path / "host") == [60, 50]


def test_the_oldest_go_until_the_size_is_kept(tmp_path):
    make(tmp_path / "gpu_0", 9, 7, 5, 3)
    make(tmp_path / "gpu_1", 8, 6, 4, 2)
    Retention(max_bytes=550).apply(tmp_path, NOW)
    assert (ages(tmp_path / "gpu_0"), ages(tmp_path / "gpu_1")) == ([5, 3], [6, 4, 2])


def test_nothing_but_the_daemons_own_files_is_touched(tmp_path):
    logdir = tmp_path / "runs"
    make(logdir / "gpu_0", 1, 0)
    make(logdir / "gpu_0", 99, 98, 97, host="another-node")
    make(logdir / "jobs/a/rank0-gpu_0", 99, 98, 97)
    make(tmp_path / "outside", 99, 98, 97)
    (logdir / "gpu_1").symlink_to(tmp_path / "outside")
    for path in layout.event_files(tmp_path / "outside"):
        (logdir / "gpu_0" / path.name).symlink_to(path)
    (logdir / "gpu_0/events.out.tfevents.1000000000.torch.1.0").touch()
    if os.geteuid() == 0:
        make(logdir / "gpu_0", 200)
        os.chown(layout.event_files(logdir / "gpu_0")[0], 12345, 12345)
    before = sorted(tmp_path.rglob("*"))
    Retention(keep_s=DAY, max_bytes=1).apply(logdir, NOW)
    assert sorted(tmp_path.rglob("*")) == before


def test_files_are_small_beside_the_limits():
    assert not Retention()
    assert Retention().rotation(9) == Rotation()
    assert Retention(10 * DAY, 9 * 10**9).rotation(9) == Rotation(10**8, DAY)


@pytest.mark.parametrize("interval_s", [0.1, 1])
def test_a_year_of_eight_gpus_stays_under_1000_files(driver, start, interval_s):
    daemon = start("--gpus=0", interval=0.1 if interval_s < 1 else 0.5)
    daemon.next_up(1)
    (path,) = layout.event_files(daemon.logdir / "gpu_0")
    before = path.stat().st_size, len(daemon.entries())
    daemon.next_up(4)
    daemon.stop()
    entry_bytes = (path.stat().st_size - before[0]) / (len(daemon.entries()) - before[1])
    entry_bytes *= 1 if interval_s < 1 else 2  # room for the slow figures and eight processes
    file_s = min(Rotation.max_age_s, Rotation.max_bytes / entry_bytes * interval_s)
    host_files = math.ceil(366 * DAY / Rotation.max_age_s)
    assert 8 * math.ceil(366 * DAY / file_s) + host_files < 1000
