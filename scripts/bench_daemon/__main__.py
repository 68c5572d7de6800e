"""The daemon's accuracy and cost beside its peers, all in one run on GPU 0.

It needs torch, nvitop and nvitop-exporter, and a GPU that nothing else uses. With --standin it
needs none of those, and measures how the cost grows with the number of GPUs. With --against
it runs beside another version of itself in place of its peers, and needs torch alone.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import monitors

CHECKOUT = Path(__file__).resolve().parents[2]


def print_table(rows: Mapping[str, Mapping[str, str]]) -> None:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    print("\n| | " + " | ".join(columns) + " |\n|" + " --- |" * (len(columns) + 1))
    for name, row in rows.items():
        print(f"| {name} | " + " | ".join(row.get(column, "") for column in columns) + " |")
    print(flush=True)


def print_costs(costs: Mapping[str, monitors.Cost], judged: Mapping[str, dict[str, str]]) -> None:
    print_table(
        {
            name: {"CPU, ms/s": f"{cost.cpu_ms_per_s:.2f}", "RSS, MiB": f"{cost.rss_mib:.0f}"}
            | judged[name]
            for name, cost in costs.items()
        }
    )


def first_sample(scratch: Path) -> None:
    times_s, stops_s = [], []
    for attempt in range(3):
        began = time.monotonic()
        monitor = monitors.gpumond(scratch / f"first{attempt}", "--interval=1h")
        monitor.await_first_entry()
        times_s.append(time.monotonic() - began)
        began = time.monotonic()
        monitor.stop()
        stops_s.append(time.monotonic() - began)
    print("From SIGTERM to exit, s:", ", ".join(f"{t:.2f}" for t in stops_s))
    print("From launch to a first sample on disk, s:", ", ".join(f"{t:.2f}" for t in times_s))


def side_by_side(scratch: Path, length_s: float) -> None:
    from accuracy import EnergyLog, judge
    from loads import Bursts

    with contextlib.ExitStack() as stack:
        running = {
            "gpumond, 1 s": monitors.gpumond(scratch / "1", "--gpus=0", "--interval=1"),
            "gpumond, 5 s": monitors.gpumond(scratch / "5", "--gpus=0"),
            "gpumond, 5 s, no GPM": monitors.gpumond(scratch / "buffer", "--gpus=0", "--no-gpm"),
            "gpumond, 5 s, nvidia-smi": monitors.gpumond(
                scratch / "smi", "--gpus=0", "--source=smi"
            ),
            "nvitop-exporter, 1 s": monitors.nvitop_exporter(scratch / "none", 1),
            "nvitop-exporter, 5 s": monitors.nvitop_exporter(scratch / "none", 5),
            "nvitop collector, 5 s": monitors.peer(scratch / "nvitop", "nvitop"),
            "nvidia-smi polling, 5 s": monitors.peer(scratch / "polling", "smi"),
        }
        for monitor in running.values():
            stack.callback(monitor.stop)
        load = Bursts()
        running["nvidia-smi polling, 5 s"].await_first_entry()
        running["nvitop collector, 5 s"].await_first_entry()
        # Apart from the costs, since watching the energy counter keeps the driver busy.
        with EnergyLog() as energy:
            truth = load.run(length_s)
        costs = monitors.costs(running, lambda: load.run(length_s / 2))
        judged = {
            name: judge(monitor.entries(), truth, energy) for name, monitor in running.items()
        }
    print_costs(costs, judged)
    pairs = (("gpumond, 1 s", "nvitop-exporter, 1 s"), ("gpumond, 5 s", "nvitop collector, 5 s"))
    for ours, theirs in pairs:
        print(
            f"CPU of {ours} / {theirs}: {costs[ours].cpu_ms_per_s / costs[theirs].cpu_ms_per_s:.2f}"
        )


def against(scratch: Path, other: Path, length_s: float) -> None:
    """Two daemons of each version at each interval, so that the noise between equals shows."""
    from accuracy import EnergyLog, judge
    from loads import Bursts

    packages = {"this": CHECKOUT / "gpumond", "other": other}
    with contextlib.ExitStack() as stack:
        running = {}
        for interval_s in (1, 5):
            for number, version in enumerate(("this", "other", "other", "this")):
                name = f"{version}, {interval_s} s, #{number + 1}"
                flags = ("--gpus=0", f"--interval={interval_s}")
                logdir = scratch / f"{interval_s}-{number}"
                running[name] = monitors.gpumond(logdir, *flags, package=packages[version])
                stack.callback(running[name].stop)
                running[name].await_first_entry()  # one by one, so that they sample out of step
        load = Bursts()
        with EnergyLog() as energy:
            truth = load.run(length_s / 2)
        costs = monitors.costs(running, lambda: load.run(length_s / 2))
        judged = {name: judge(each.entries(), truth, energy) for name, each in running.items()}
    print_costs(costs, judged)
    for interval_s in (1, 5):
        this, others = (
            sum(c.cpu_ms_per_s for name, c in costs.items() if f"{version}, {interval_s} s" in name)
            for version in packages
        )
        print(f"CPU of this / other at {interval_s} s: {this / others:.2f}")


def slowdown(scratch: Path, length_s: float) -> None:
    """Half-second stretches with the daemon running and suspended, in the order ABBA."""
    from loads import LaunchBoundTraining

    monitor = monitors.gpumond(scratch / "slowdown", "--gpus=0", "--interval=0.5")
    training = LaunchBoundTraining()
    monitor.await_first_entry()
    family = monitor.family()

    def step_s(monitored: bool) -> float:
        for process in family:
            process.resume() if monitored else process.suspend()
        return training.step_s(0.5)

    ratios = []
    for _ in range(max(round(length_s / 2), 2)):
        first, *bare, last = (step_s(monitored) for monitored in (True, False, False, True))
        ratios.append((first + last) / sum(bare) - 1)
    monitor.stop()
    margin = 2 * statistics.stdev(ratios) / len(ratios) ** 0.5
    print(
        f"Slowdown of a {1000 * bare[0]:.1f} ms launch-bound step at a 0.5 s interval:",
        f"{statistics.fmean(ratios):+.2%} +- {margin:.2%} (two standard errors)",
    )


def scaling(scratch: Path, length_s: float) -> None:
    sys.path.append(str(CHECKOUT))
    from tests.standins.driver import Driver, build_library

    library, rows = build_library(scratch), {}
    for count in (1, 8, 80):
        driver = Driver(scratch / f"driver{count}", library, count)
        monitor = monitors.gpumond(scratch / str(count), "--interval=1", env=driver.environment)
        monitor.await_first_entry()
        time.sleep(3)
        (cost,) = monitors.costs({"": monitor}, lambda: time.sleep(length_s / 2)).values()
        monitor.stop()
        rows[f"{count} GPUs at 1 s"] = {
            "CPU for each GPU, ms/s": f"{cost.cpu_ms_per_s / count:.2f}",
            "RSS, MiB": f"{cost.rss_mib:.0f}",
        }
    print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=80, help="length of the longest part")
    parser.add_argument("--standin", action="store_true", help="use the stand-in driver")
    parser.add_argument("--against", type=Path, metavar="DIR", help="another version's gpumond/")
    arguments = parser.parse_args()
    other = arguments.against and arguments.against.absolute()
    if other and not (other.name == "gpumond" and (other / "__main__.py").is_file()):
        parser.error(f"{other} is not a package named gpumond")
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        if arguments.standin:
            scaling(scratch, arguments.seconds)
        elif other:
            against(scratch, other, arguments.seconds)
        else:
            first_sample(scratch)
            side_by_side(scratch, arguments.seconds)
            slowdown(scratch, arguments.seconds / 3)


if __name__ == "__main__":
    main()
