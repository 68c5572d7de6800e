"""A line for each sample of a GPU."""

import time

from gpumond.model.samples import Sample
from gpumond.sinks.printer import Printer

_COLUMNS = (
    ("utilization", "util {:3.0f}%"),
    ("utilization/sm", "SM {:3.0f}%"),
    ("memory_used", "memory {:6.0f} MiB"),
    ("power/watts", "power {:4.0f} W"),
    ("temperature/celsius", "{:3.0f} C"),
    ("clocks/sm_mhz", "{:4.0f} MHz"),
)


class ConsoleSink:
    def __init__(self, printer: Printer) -> None:
        self._printer = printer

    def write(self, sample: Sample) -> None:
        if sample.gpu and "health/up" in sample.values:
            clock = time.strftime("%H:%M:%S", time.localtime(sample.wall_time))
            label = " (replay)" if sample.source == "replay" else ""
            self._printer(f"{clock}  GPU {sample.gpu.index}{label}  {_figures(sample)}")

    def close(self, timeout_s: float) -> None:
        self._printer.flush(timeout_s)


def _figures(sample: Sample) -> str:
    if not sample.up:
        return "does not answer"
    values = sample.values
    return "  ".join(form.format(values[tag]) for tag, form in _COLUMNS if tag in values)
