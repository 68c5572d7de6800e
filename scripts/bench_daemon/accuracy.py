"""Holding what a monitor logged against the load's own clock and the energy counter."""

import statistics
import threading
import time
from collections.abc import Iterator, Sequence

import numpy
import pynvml
from loads import Truth
from peers import INTERVAL_S

from gpumond.logs.entries import Entry


class EnergyLog:
    """Notes when the driver's energy counter moves, which is ten times a second."""

    def __enter__(self) -> "EnergyLog":
        self._times: list[float] = []
        self._joules: list[float] = []
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._read)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join()

    def covers(self, start: float, end: float) -> bool:
        return self._times[1] < start and end < self._times[-1]

    def watts(self, start: float, end: float) -> float:
        before, after = numpy.interp([start, end], self._times, self._joules)
        return float(after - before) / (end - start)

    def _read(self) -> None:
        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
        while not self._stop.wait(0.02):
            joules = pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000
            if joules not in self._joules[-1:]:
                self._times.append(time.time())
                self._joules.append(joules)


def spans(entries: Sequence[Entry], tag: str) -> Iterator[tuple[float, float, float]]:
    """Start, end and value."""
    for entry in entries:
        if tag in entry.scalars:
            span_s = next((record["span_s"] for record in entry.records("sample")), INTERVAL_S)
            yield entry.wall_time - span_s, entry.wall_time, entry.scalars[tag]


def judge(entries: Sequence[Entry], truth: Truth, energy: EnergyLog) -> dict[str, str]:
    verdicts = {}
    if found := [s for s in spans(entries, "utilization") if energy.covers(*s[:2])]:
        errors = [abs(value - truth.utilization(start, end)) for start, end, value in found]
        verdicts["utilization error, points"] = f"{statistics.fmean(errors):.2f}"
        verdicts["worst"] = f"{max(errors):.2f}"
    if found := [s for s in spans(entries, "power/watts") if energy.covers(*s[:2])]:
        pairs = [(value, energy.watts(start, end)) for start, end, value in found]
        errors = [abs(logged / true - 1) for logged, true in pairs]
        logged_sum, true_sum = map(sum, zip(*pairs, strict=True))
        verdicts["power error"] = f"{statistics.fmean(errors):.1%}"
        verdicts["over the run"] = f"{logged_sum / true_sum - 1:+.1%}"
    if found := [s for s in spans(entries, "memory_used/peak") if energy.covers(*s[:2])]:
        verdicts["spikes seen"] = _spikes_seen(found, entries, truth)
    return verdicts


def _spikes_seen(
    peaks: Sequence[tuple[float, float, float]], entries: Sequence[Entry], truth: Truth
) -> str:
    resting_mib = statistics.median(value for _, _, value in spans(entries, "memory_used"))
    judged = [s for s in truth.spikes if peaks[0][0] < s[0] and s[1] < peaks[-1][1]]
    seen = sum(
        any(
            start < stop and begin < end and peak > resting_mib + 0.98 * size
            for start, end, peak in peaks
        )
        for begin, stop, size in judged
    )
    return f"{seen} of {len(judged)}"
