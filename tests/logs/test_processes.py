import os
import signal
import subprocess

import psutil

from gpumond.logs.live import processes
from gpumond.logs.live.processes import OomKills, process_state
from tests.support.waiting import wait_until


def test_a_process_is_alive_stopped_dead_and_then_unknown():
    with subprocess.Popen(["sleep", "600"]) as child:
        try:
            began = psutil.Process(child.pid).create_time()
            assert process_state(child.pid, began) == "alive"
            assert process_state(child.pid, began - 60) is None  # its PID has been given out again
            os.kill(child.pid, signal.SIGSTOP)
            wait_until(lambda: process_state(child.pid) == "stopped")
        finally:
            child.kill()
        wait_until(lambda: process_state(child.pid) == "dead")
    assert process_state(child.pid, began) is None


def test_only_a_rise_in_the_count_is_an_oom_kill(monkeypatch):
    files = {"/proc/self/cgroup": "0::/job\n", "/proc/vmstat": "pgfault 3\noom_kill 7\n"}
    files["/sys/fs/cgroup/job/memory.events"] = "oom 0\noom_kill 0\n"
    monkeypatch.setattr(processes, "_text", lambda path: files.get(path, ""))
    kills = OomKills()
    assert [kills.seconds_since_last(), kills.seconds_since_last()] == [None, None]
    files["/sys/fs/cgroup/job/memory.events"] = "oom 1\noom_kill 1\n"
    assert kills.seconds_since_last() is not None
