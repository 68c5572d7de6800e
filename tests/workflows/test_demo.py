import json
import os
import re
import signal
import socket
import subprocess
import urllib.request

import pytest

from gpumond.logs import layout
from gpumond.logs.reader import find_runs, read_header
from tests.support.daemons import COMMAND, environment, run, signal_another_thread
from tests.support.logs import points, texts, values
from tests.support.waiting import wait_until


def test_without_a_gpu_it_replays_and_says_so_everywhere(driver, tmp_path):
    driver.remove()
    for _ in range(2):
        done = run("demo", "--no-serve")
    assert done.returncode == 0
    assert "REPLAY" in done.stdout
    assert "GPU 0 (replay)  util" in done.stdout
    replay = tmp_path / "runs/replay/gpu_0"
    assert find_runs(tmp_path / "runs") == [replay]
    header = read_header(layout.event_files(replay)[0])
    assert (header.source, header.gpu_name) == ("replay", "NVIDIA H200 (replay)")
    assert "a replay of a recording" in texts(replay, "gpu")[0]
    assert [step for step, _ in points(replay)["utilization"]] == list(range(2 * 89))
    one_thread = values(replay, "utilization")[20], values(replay, "utilization/sm")[20]
    assert one_thread == pytest.approx((99.5, 0.75), abs=0.3)
    assert max(values(replay, "memory_used/peak")) == 2931 + 30 * 1024


def test_with_a_gpu_it_monitors_a_real_training_loop(driver, tmp_path):
    done = run("demo", "--no-serve", env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 0, done.stderr
    assert "replay" not in done.stdout.lower()
    assert set(values(tmp_path / "runs/gpu_1", "memory_used")) == {1001}
    (job,) = (tmp_path / "runs/jobs").glob("*/rank0-cpu")
    assert values(job, "host_ms/forward")


@pytest.mark.gpu
def test_on_a_real_gpu_both_sides_log_the_same_card(tmp_path):
    done = run("demo", "--no-serve")
    assert done.returncode == 0, done.stderr
    (job,) = (tmp_path / "runs/jobs").glob("*/rank0-gpu_*")
    card = tmp_path / "runs" / job.name.removeprefix("rank0-")
    assert len({read_header(layout.event_files(run)[0]).gpu_uuid for run in (job, card)}) == 1
    assert max(values(card, "utilization")) > 50
    assert min(values(job, "gpu_ms/forward")) > 0


def test_it_serves_tensorboard_on_localhost_until_stopped(driver):
    driver.remove()
    command = [*COMMAND, "demo", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment()) as demo:
        try:
            line = next(line for line in demo.stdout if "TensorBoard is at" in line)
            address = re.search(r"http://127\.0\.0\.1:\d+/", line)[0]
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            wait_until(lambda: json.load(opener.open(address + "data/runs")) == ["replay/gpu_0"])
            signal_another_thread(demo.pid, signal.SIGTERM)
            demo.wait(60)
        finally:
            demo.kill()
    assert demo.returncode == 0


def test_a_port_that_is_taken_gets_a_clear_line(driver):
    driver.remove()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run("demo", "--port", port)
    assert done.returncode == 1
    assert f"{port}" in done.stderr  # an old TensorBoard's server says so in its own words
    assert "in use" in done.stderr
    assert "Traceback" not in done.stderr
    assert os.listdir("runs") == ["replay"]
