"""The sink that prints a line for each sample of a GPU."""

from gpumond.model.printing.units import clock, whole
from gpumond.model.samples import Sample
from gpumond.sinks.printer import Printer

_COLUMNS = (
    ("utilization", "util {:>3}%"),
    ("utilization/sm", "SM {:>3}%"),
    ("memory_used", "memory {:>6} MiB"),
    ("power/watts", "power {:>4} W"),
    ("temperature/celsius", "{:>3} C"),
    ("clocks/sm_mhz", "{:>4} MHz"),
)


class ConsoleSink:
    def __init__(self, printer: Printer) -> None:
        self._printer = printer

    def write(self, sample: Sample) -> None:
        if sample.gpu and "health/up" in sample.values:
            when = clock(sample.wall_time, date=False)
            label = " (replay)" if sample.source == "replay" else ""
            self._printer(f"{when}  GPU {sample.gpu.label}{label}  {_figures(sample)}")

    def close(self, timeout_s: float) -> None:
        self._printer.flush(timeout_s)


def _figures(sample: Sample) -> str:
    if not sample.up:
        return "does not answer"
    values = sample.values
    return "  ".join(form.format(whole(values[tag])) for tag, form in _COLUMNS if tag in values)
