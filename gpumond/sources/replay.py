"""Our recording of one H200, for the demo on a machine without a GPU.

It has a row for every 0.5 s of 89 s: idle, matrix products, a one-thread kernel, memory copies,
two patterns of bursts, and a 0.8 s spike of 30 GiB. Utilization and PCIe traffic are GPM's
means, power is the mean of the driver's buffer, and the rest are single readings.
"""

import csv
from collections.abc import Iterator
from importlib import resources

from gpumond.model.samples import Gpu
from gpumond.sources import aggregation
from gpumond.sources.source import GpuReading

GPU = Gpu(0, "GPU-00000000-0000-0000-0000-000000000000", "NVIDIA H200 (replay)", None, "580.178.04")
INTERVAL_S = 1.0

_ROWS_PER_INTERVAL = 2


def replay() -> Iterator[GpuReading]:
    text = resources.files(__package__).joinpath("h200_recording.csv").read_text()
    range_check = aggregation.RangeCheck()
    aggregator = aggregation.IntervalAggregator(range_check)
    for count, row in enumerate(csv.DictReader(text.splitlines()), start=1):
        del row["time_s"]
        aggregator.add(aggregation.throttling(int(row.pop("clock_event_reasons"))))
        aggregator.add(aggregation.memory_in_use(float(row.pop("memory_used"))))
        aggregator.add((tag, float(cell)) for tag, cell in row.items())
        if count % _ROWS_PER_INTERVAL == 0:
            values = aggregator.take()
            methods = dict.fromkeys(values, "replay")
            aggregation.add_derived(values, methods, INTERVAL_S, range_check)
            tick = count // _ROWS_PER_INTERVAL - 1
            yield GpuReading(GPU.index, tick, INTERVAL_S, values, methods)
