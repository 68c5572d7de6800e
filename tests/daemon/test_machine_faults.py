"""The real daemon process, through the faults of disks and clocks, and `kill -9`."""

import errno
import os
import shutil
import subprocess
import sys

import pytest

from gpumond.daemon.core import held_entries
from gpumond.logs import layout
from tests.standins.driver_state import STALL
from tests.support.daemons import is_gone, suspend
from tests.support.logs import points
from tests.support.waiting import wait_until


def printed(daemon):
    return daemon.output.count("GPU 0  util") + daemon.output.count("GPU 0  does not")


def wait_for_more_samples(daemon, count):
    target = printed(daemon) + count
    daemon.wait(lambda: printed(daemon) >= target)


def assert_nothing_lost(daemon):
    assert daemon.stop() == 0
    steps = [step for step, _ in points(daemon.logdir / "gpu_0")["health/up"]]
    assert steps == sorted(set(steps))
    assert len(steps) == daemon.output.count("  GPU 0  ") - 1  # less the line that lists it


@pytest.mark.parametrize("fault", [errno.ENOSPC, errno.EROFS, STALL], ids=["full", "ro", "stalled"])
def test_samples_are_held_while_the_disk_fails_and_written_when_it_clears(driver, start, fault):
    daemon = start("--console", env=driver.faulty_machine)
    daemon.next_up()
    driver.break_disk(daemon.logdir, fault)
    daemon.wait_for_text("Cannot write to")
    wait_for_more_samples(daemon, 8)
    assert len(layout.event_files(daemon.logdir / "gpu_0")) == 1
    driver.heal()
    daemon.wait_for_text("again; 0 entries dropped")
    assert_nothing_lost(daemon)
    assert daemon.output.count("Cannot write to") == 1
    assert len(os.listdir(daemon.logdir / "gpu_0")) == 2


def test_on_a_real_full_disk_too(driver, start, tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path]).returncode:
        pytest.skip("cannot mount a small disk here")
    try:
        daemon = start("--console", interval=0.1)
        daemon.next_up()
        with pytest.raises(OSError, match="No space"):
            (tmp_path / "filler").write_bytes(bytes(2 << 20))
        daemon.wait_for_text("No space left on device. Holding the logs")
        wait_for_more_samples(daemon, 20)
        (tmp_path / "filler").unlink()
        daemon.wait_for_text("again; 0 entries dropped")
        assert_nothing_lost(daemon)
        assert all(path.stat().st_size for path in (daemon.logdir / "gpu_0").iterdir())
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize("interval_s", [0.1, 5, 3600])
def test_at_least_an_hour_can_be_held(interval_s):
    assert held_entries(interval_s) * interval_s >= 3600


def test_it_stops_though_the_disk_is_stalled_and_says_what_was_lost(driver, start):
    daemon = start("--console", env=driver.faulty_machine)
    daemon.next_up()
    driver.break_disk(daemon.logdir, STALL)
    wait_for_more_samples(daemon, 3)
    assert daemon.stop() == 0
    assert "entries never reached" in daemon.output


def test_a_deleted_log_directory_comes_back_with_its_lock(driver, start):
    daemon = start()
    before = daemon.next_up()[0].step
    shutil.rmtree(daemon.logdir.rename("doomed"))
    assert daemon.next_up()[0].step > before
    daemon.wait((daemon.logdir / ".gpumond/status.json").exists)
    second = start()
    assert second.popen.wait(60) == 1
    assert f"PID {daemon.pid}" in second.output


def test_a_daemon_that_has_lost_its_directory_to_another_leaves(driver, start):
    first = start()
    first.next_up(2)  # at the first sample it is writing its status
    suspend(first.process)
    shutil.rmtree(first.logdir)
    second = start()
    second.next_up()
    first.process.resume()
    assert first.popen.wait(60) == 1
    assert f"PID {second.pid}" in first.output
    second.next_up()
    assert (second.logdir / ".gpumond/status.json").exists()


@pytest.mark.parametrize("source", ["nvml", "smi"])
def test_kill_9_leaves_no_child_no_lock_and_all_history(driver, start, source):
    shown = 0
    for samples in (1, 3, 2):
        daemon = start("--source", source, "--console")
        daemon.wait_for_text("GPU 0  util", samples)
        children = daemon.process.children()
        daemon.kill()
        shown += printed(daemon) - 1  # at most the current one is lost
        wait_until(lambda children=children: all(map(is_gone, children)))
    steps = [step for step, _ in points(daemon.logdir / "gpu_0")["health/up"]]
    assert len(steps) >= shown
    assert steps == sorted(set(steps))


old_waits = pytest.mark.skipif(sys.version_info < (3, 11), reason="its waits go by the wall clock")


@old_waits
@pytest.mark.parametrize("jump_s", [86_400, -86_400])
def test_when_the_clock_jumps_steps_rise_as_before(driver, start, jump_s):
    driver.state.stamps_from_boot = False
    daemon = start("--no-gpm", interval=0.5, env=driver.faulty_machine)
    (before,) = daemon.next_up()
    driver.state.clock_offset_s = jump_s
    driver.state.origin_s += jump_s
    after = daemon.next_up(4)[-1]
    assert after.wall_time - before.wall_time == pytest.approx(jump_s, abs=100)
    assert 0 < after.step - before.step < 200
    assert after.scalars["utilization"] == 50
    assert daemon.records("gpu")[-1]["methods"]["utilization"] == "sample buffer"
    daemon.stop()
    driver.state.clock_offset_s = 0
    driver.state.origin_s -= jump_s
    restarted = start(env=driver.faulty_machine)
    assert restarted.next_up()[0].step > after.step


@old_waits
@pytest.mark.parametrize("source", ["nvml", "smi"])
def test_after_sleep_there_is_a_gap_and_no_burst(driver, start, source):
    daemon = start("--source", source, interval=1, env=driver.faulty_machine)
    (before,) = daemon.next_up()
    family = [daemon.process, *daemon.process.children()]
    for process in family:
        suspend(process)
    driver.state.slept_s = 3600
    for process in family:
        process.resume()
    after = daemon.next_entries(3, where=lambda entry: entry.step > before.step + 3600)
    assert len(daemon.entries()) < after[-1].step - 3500
    assert set(daemon.values("health/up")) == {1}
    assert max(record["span_s"] for record in daemon.records("sample")) < 30


def test_retention_runs_only_when_asked_for(driver, start, tmp_path):
    directory = tmp_path / "runs/gpu_0"
    directory.mkdir(parents=True)
    old = [directory / layout.next_event_file([], 1e9 + n, layout.host_name()) for n in range(4)]
    for path in old:
        path.touch()
        os.utime(path, (1e9, 1e9))
    first = start()
    first.next_up(2)
    first.stop()
    assert all(path.exists() for path in old)
    start("--keep=90d").wait(lambda: not any(path.exists() for path in old[:3]))
