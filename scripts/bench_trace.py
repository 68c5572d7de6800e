"""The time and memory of `gpumond report` on ever larger copies of a trace.

python scripts/bench_trace.py TRACE.json.gz [MB]...
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NUMBERS = ("correlation", "External id", "Sequence number")


def write_copies(trace, path, size):
    """Each copy follows the last, with numbers of its own."""
    events = [event for event in trace["traceEvents"] if event.get("ph") == "X"]
    length = max(e["ts"] + e["dur"] for e in events) - min(e["ts"] for e in events)
    header = {key: value for key, value in trace.items() if key != "traceEvents"}
    with path.open("w") as file:
        file.write(json.dumps(header)[:-1] + ', "traceEvents": [{}')
        while file.tell() < size:
            for event in events:
                event["ts"] += length
                for key in event.get("args", {}).keys() & NUMBERS:
                    event["args"][key] += 10_000_000
                file.write(",\n" + json.dumps(event))
        file.write("]}")


def measure(path):
    began = time.perf_counter()
    command = [sys.executable, "-m", "gpumond", "report", path]
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    wall_s, cpu_s = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
    megabytes = path.stat().st_size / 1e6
    print(
        f"{megabytes:5.0f} MB: {wall_s:5.1f} s, {1e3 * cpu_s / megabytes:3.0f} ms of CPU a MB, "
        f"{usage.ru_maxrss / 1024:4.0f} MiB"
    )


if __name__ == "__main__":
    with gzip.open(sys.argv[1]) as source:
        original = json.load(source)
    with tempfile.TemporaryDirectory() as directory:
        for wanted in sys.argv[2:] or [50, 150, 500]:
            copy = Path(directory, "trace.json")
            write_copies(original, copy, float(wanted) * 1e6)
            measure(copy)
