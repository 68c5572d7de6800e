"""Keeps one nvidia-smi running, and turns its rows into a GpuReading for each interval."""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence

from gpumond.model.errors import DriverError
from gpumond.model.metrics.catalogue import MEAN, METRICS, PEAK
from gpumond.model.samples import Gpu
from gpumond.sources.aggregation import IntervalAggregator, RangeCheck, add_derived
from gpumond.sources.children import Child, Children, describe_exit, kill
from gpumond.sources.schedule import POLL_S, SHORTEST_SPAN_S, SLOW_S, Schedule, now
from gpumond.sources.smi import rows
from gpumond.sources.smi.instances import InstanceWatcher
from gpumond.sources.smi.program import CALL_TIMEOUT_S, Smi, excerpt, gpu_query
from gpumond.sources.source import (
    Deliver,
    Ended,
    GpuReading,
    LayoutChanged,
    ProcessListing,
    SourceOptions,
)

_ROW_PERIOD_S = 0.2  # as often as the driver renews its utilization figure
_FRESH_S = 1.0
_START_S = 5.0  # for a new process's first row, on a busy machine
_MAX_LINE_BYTES = 4096
_MAX_STRAY_LINES = 1000


class _WatchedGpu:
    def __init__(self, gpu: Gpu) -> None:
        self.index = gpu.index
        self.mig = gpu.mig
        self.range_check = RangeCheck()
        self.aggregator = IntervalAggregator(self.range_check)
        self.last_row_s = -math.inf
        self._first = True

    def take_reading(
        self, tick: int, span_s: float, unsupported: dict[str, str], failing: dict[str, str]
    ) -> GpuReading:
        values = self.aggregator.take()
        methods = {
            tag: "sub-sampling" if METRICS[tag].kind in (MEAN, PEAK) else "one reading"
            for tag in values
        }
        add_derived(values, methods, span_s, self.range_check)
        first, self._first = self._first, False
        return GpuReading(self.index, tick, span_s, values, methods, unsupported, failing, first)


class SmiSource:
    name = "smi"

    def __init__(self, children: Children, options: SourceOptions) -> None:
        self._smi = Smi(children)
        began_s = now()
        self.inventory = self._smi.take_inventory()
        self._silences_s = deque([now() - began_s], maxlen=20)
        self._awaits_first_row = False
        self._period_ms = max(round(1000 * min(_ROW_PERIOD_S, options.interval_s / 2)), 1)
        self._watched: dict[str, _WatchedGpu] = {}
        self._instances = InstanceWatcher(self._smi, self.inventory, ())
        self._failing: dict[str, str] = {}
        self._changed = threading.Condition()
        self._stop = threading.Event()
        self._deliver: Deliver = lambda message: None
        self._loop: Child | None = None
        self._ticker: threading.Thread | None = None

    @property
    def slowness_s(self) -> float:
        with self._changed:
            least_s = _START_S if self._awaits_first_row else 0.0
            return min(max(1.5 * max(self._silences_s), least_s), CALL_TIMEOUT_S)

    def watch(self, gpus: Sequence[Gpu], schedule: Schedule, deliver: Deliver) -> None:
        answering = self.inventory.answering
        cards = [gpu for gpu in gpus if not gpu.instance]
        self._watched = {card.uuid: _WatchedGpu(card) for card in cards if card.uuid in answering}
        self._instances = InstanceWatcher(self._smi, self.inventory, gpus)
        self._deliver = deliver
        if not self._watched:
            return
        try:
            arguments = ("-i", ",".join(self._watched), "-lms", str(self._period_ms))
            loop = self._loop = self._smi.start(gpu_query(self._smi.loop_fields), *arguments)
        except DriverError as error:
            deliver(Ended(str(error)))
            return
        self._awaits_first_row = True
        self._ticker = _start_thread(lambda: self._tick(schedule))
        _start_thread(lambda: self._read_rows(loop))
        _start_thread(lambda: self._repeat(self._list_processes))
        if self._instances.cards:
            _start_thread(lambda: self._repeat(self._read_instances))

    def finish(self, timeout_s: float) -> None:
        self._stop.set()
        if self._ticker:
            self._ticker.join(timeout_s)

    def close(self) -> None:
        self._deliver = lambda message: None
        self._stop.set()
        if self._loop:
            kill(self._loop)

    def _read_rows(self, loop: Child) -> None:
        assert loop.stdout
        strays, last_stray, last_row_s = 0, b"", now()
        fields = self._smi.loop_fields
        with loop.stdout as pipe:
            while strays < _MAX_STRAY_LINES and (line := pipe.readline(_MAX_LINE_BYTES)):
                row = rows.parse_row(line, fields)
                if row is None or row["uuid"] not in self._watched:
                    strays += 1
                    if line.strip():
                        last_stray = line
                    continue
                strays, last_stray, silence_s, last_row_s = 0, b"", now() - last_row_s, now()
                with self._changed:
                    self._awaits_first_row = False
                    if values := list(rows.values_of(row)):
                        self._watched[row["uuid"]].aggregator.add(values)
                        self._watched[row["uuid"]].last_row_s = last_row_s
                    if silence_s > self._period_ms / 2000:  # a new round, not the next GPU's row
                        self._silences_s.append(silence_s)
                    self._changed.notify()
                self._note_mig_mode(self._watched[row["uuid"]], rows.mig_mode(row))
            cause = describe_exit(loop) if strays < _MAX_STRAY_LINES else "prints no rows"
        self._deliver(Ended(f"it {cause}" + (f": {excerpt(last_stray)}" if last_stray else "")))

    def _note_mig_mode(self, watched: _WatchedGpu, mig: bool | None) -> None:
        if mig is not None and mig != watched.mig:
            watched.mig = mig
            self._deliver(LayoutChanged())

    def _has_first_figures(self) -> bool:
        return self._instances.has_tried and all(each.aggregator for each in self._watched.values())

    def _tick(self, schedule: Schedule) -> None:
        (tick, due_s), began_s = schedule.first_tick(), now()
        with self._changed:  # it may be slow to start, and the next interval may be an hour away
            self._changed.wait_for(self._has_first_figures, schedule.grace_s)
        stopping = False
        while not stopping:
            stopping = self._stop.wait(due_s - now())
            if now() - due_s > POLL_S:  # we were held up, and rows of that time are in the pipe
                self._stop.wait(_ROW_PERIOD_S)
            moment_s = now()
            span_s, began_s = moment_s - began_s, moment_s
            tick = max(tick, schedule.last_tick(moment_s))
            readings = self._take_readings(tick, span_s)
            if moment_s - due_s <= schedule.grace_s and (span_s > SHORTEST_SPAN_S or not stopping):
                for reading in readings:
                    self._deliver(reading)
                    for of_instance in self._instances.readings_on(reading):
                        self._deliver(of_instance)
            tick += 1
            due_s = schedule.due(tick)

    def _take_readings(self, tick: int, span_s: float) -> list[GpuReading]:
        """Leaves out a GPU that has no fresh row. The daemon decides whether it is down."""
        lacks = dict.fromkeys(self._smi.unknown_fields, "this driver has no such field")
        failing = self._failing | self._instances.failing
        with self._changed:
            fresh_s = now() - max(self.slowness_s, _FRESH_S)
            readings = [
                (watched.last_row_s, watched.take_reading(tick, span_s, lacks, failing))
                for watched in self._watched.values()
            ]
        return [reading for row_s, reading in readings if reading.values and row_s > fresh_s]

    def _repeat(self, work: Callable[[], None]) -> None:
        while True:
            began_s = now()
            work()
            if self._stop.wait(max(began_s + SLOW_S - now(), POLL_S)):
                return

    def _read_instances(self) -> None:
        self._instances.read(lambda message: self._deliver(message))  # `close` replaces it
        with self._changed:
            self._changed.notify()

    def _list_processes(self) -> None:
        """A separate call each time, because in loop mode "no processes" prints nothing."""
        try:
            answer = self._smi.call(rows.PROCESS_QUERY, "-i", ",".join(self._watched))
            found = rows.parse_processes(answer.lines)
            if not (answer.worked or found):
                raise DriverError(f"nvidia-smi {answer.summary}")
        except DriverError as error:
            self._failing = {"processes": str(error)}
        else:
            self._failing = {}
            for uuid, watched in self._watched.items():
                self._deliver(ProcessListing(watched.index, SLOW_S, found.get(uuid, ())))


def _start_thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="gpumond-smi", daemon=True)
    thread.start()
    return thread
