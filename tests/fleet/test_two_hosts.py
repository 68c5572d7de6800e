"""Two hosts, each with its daemon and two ranks of one job, on one `{host}` log directory."""

import json
import subprocess
import sys
from pathlib import Path

from tests.standins.driver import Driver, uuid_of
from tests.support.daemons import environment, run
from tests.support.waiting import wait_until

AS_HOST = "import os, socket; socket.gethostname = lambda: os.environ['NODE']\n"
GPUMOND = (sys.executable, "-c", AS_HOST + "from gpumond.cli import main; main()")
TRAINING = """
import os, time
from gpumond.client import timer
from tests.standins import cuda, driver

cuda.uuid_of = lambda index: driver.uuid_of(int(os.environ["RANK"]))
gpu = cuda.Cuda().install(setattr)
for _ in timer.steps(iter(lambda: os.path.exists("enough"), True)):
    with timer("forward"):
        gpu.launch(10)
        time.sleep(0.01)
    timer.count(samples=8)
"""


def test_they_give_one_report(nvml_library, tmp_path):
    shared = {"GPUMOND_LOGDIR": "runs/{host}", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}
    shared |= {"GPUMOND_RUN": "exp", "GPUMOND_INTERVAL": "0.2"}
    daemons, ranks = [], []
    try:
        for number, host in enumerate(["east", "west"]):
            driver = Driver(tmp_path / host, nvml_library)
            for index in range(2):
                card = 2 * number + index
                driver.set(index, uuid=uuid_of(card).encode(), busy_watts=200 + 100 * card)
            variables = environment(NODE=host, **shared, **driver.environment)
            daemons.append(subprocess.Popen([*GPUMOND, "start"], env=variables))
            for rank in (2 * number, 2 * number + 1):
                command = [sys.executable, "-c", AS_HOST + TRAINING]
                ranks.append(subprocess.Popen(command, env=variables | {"RANK": str(rank)}))

        def is_joined():
            report = json.loads(run("report", "runs/{host}", "--json").stdout or "{}")
            return len(report.get("gpus", ())) == 4

        wait_until(is_joined)
    finally:
        Path("enough").touch()
        for process in ranks:
            process.wait(60)
        for process in daemons:
            process.terminate()
            process.wait(60)
    report = json.loads(run("report", "runs", "--json").stdout)
    assert (report["other_jobs"], report["job"]["state"]) == ([], "finished")
    assert [(gpu["label"], gpu["ranks"], round(gpu["watts"], -2)) for gpu in report["gpus"]] == [
        ("GPU 0 of east", [0], 200),
        ("GPU 1 of east", [1], 300),
        ("GPU 0 of west", [2], 400),
        ("GPU 1 of west", [3], 500),
    ]
    steps = sum(rank["steps"] for rank in report["job"]["ranks"])
    assert report["job"]["throughput"]["samples"]["total"] == 8 * steps
