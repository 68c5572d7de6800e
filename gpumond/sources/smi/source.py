"""Keeps one nvidia-smi running, and turns its rows into a Reading for each interval."""

import threading
from collections import deque
from collections.abc import Callable, Sequence

from gpumond.model.catalogue import MEAN, METRICS, PEAK
from gpumond.model.errors import DriverError
from gpumond.model.samples import Gpu, Process
from gpumond.sources.children import Child, Children, fate, kill
from gpumond.sources.schedule import SHORTEST_SPAN_S, SLOW_S, Schedule, now
from gpumond.sources.smi import rows
from gpumond.sources.smi.program import CALL_TIMEOUT_S, Smi, excerpt, gpu_query
from gpumond.sources.source import Deliver, Ended, Options, Reading
from gpumond.sources.tally import Plausibility, Tally, add_derived

_ROW_PERIOD_S = 0.2  # as often as the driver renews its utilization figure
_MAX_LINE_BYTES = 4096
_MAX_STRAY_LINES = 1000


class _Watched:
    def __init__(self, index: int) -> None:
        self.index = index
        self.plausibility = Plausibility()
        self.tally = Tally(self.plausibility)
        self.processes: tuple[Process, ...] | None = None

    def take_reading(
        self, tick: int, span_s: float, unsupported: dict[str, str], failing: dict[str, str]
    ) -> Reading:
        values = self.tally.take()
        methods = {
            tag: "sub-sampling" if METRICS[tag].kind in (MEAN, PEAK) else "one reading"
            for tag in values
        }
        add_derived(values, methods, span_s, self.plausibility)
        processes, self.processes = self.processes, None
        return Reading(self.index, tick, span_s, values, methods, processes, unsupported, failing)


class SmiSource:
    name = "smi"

    def __init__(self, children: Children, options: Options) -> None:
        self._smi = Smi(children)
        began_s = now()
        self.inventory = self._smi.take_inventory()
        self._silences_s = deque([now() - began_s], maxlen=20)
        self._period_ms = max(round(1000 * min(_ROW_PERIOD_S, options.interval_s / 2)), 1)
        self._watched: dict[str, _Watched] = {}
        self._failing: dict[str, str] = {}
        self._changed = threading.Condition()
        self._stop = threading.Event()
        self._deliver: Deliver = lambda message: None
        self._loop: Child | None = None
        self._ticker: threading.Thread | None = None

    @property
    def slowness_s(self) -> float:
        with self._changed:
            return min(1.5 * max(self._silences_s), CALL_TIMEOUT_S)

    def watch(self, gpus: Sequence[Gpu], schedule: Schedule, deliver: Deliver) -> None:
        answering = self.inventory.answering
        self._watched = {g.uuid: _Watched(g.index) for g in gpus if g.uuid in answering}
        self._deliver = deliver
        if not self._watched:
            return
        try:
            arguments = ("-i", ",".join(self._watched), "-lms", str(self._period_ms))
            loop = self._loop = self._smi.start(gpu_query(self._smi.fields), *arguments)
        except DriverError as error:
            deliver(Ended(str(error)))
            return
        self._ticker = _start_thread(lambda: self._tick(schedule))
        _start_thread(lambda: self._read_rows(loop))
        _start_thread(lambda: self._list_processes(schedule))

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
        strays, last_stray, heard_s = 0, b"", now()
        with loop.stdout as pipe:
            while strays < _MAX_STRAY_LINES and (line := pipe.readline(_MAX_LINE_BYTES)):
                row = rows.parse_row(line, self._smi.fields)
                if row is None or row["uuid"] not in self._watched:
                    strays, last_stray = strays + 1, line if line.strip() else last_stray
                    continue
                strays, last_stray, silence_s, heard_s = 0, b"", now() - heard_s, now()
                with self._changed:
                    self._watched[row["uuid"]].tally.add(rows.values_of(row))
                    if silence_s > self._period_ms / 2000:  # a new round, not the next GPU's row
                        self._silences_s.append(silence_s)
                    self._changed.notify()
            cause = fate(loop) if strays < _MAX_STRAY_LINES else "prints no rows"
        self._deliver(Ended(f"it {cause}" + (f": {excerpt(last_stray)}" if last_stray else "")))

    def _tick(self, schedule: Schedule) -> None:
        tick, began_s = schedule.first_tick(), now()
        with self._changed:  # it may be slow to start, and the next interval may be an hour away
            self._changed.wait_for(
                lambda: all(watched.tally for watched in self._watched.values()), schedule.grace_s
            )
        while True:
            stopping = self._stop.wait(schedule.due(tick) - now())
            moment_s = now()
            span_s, began_s = moment_s - began_s, moment_s
            punctual = moment_s - schedule.due(tick) <= schedule.grace_s
            tick = max(tick, schedule.last_tick(moment_s))
            for reading in self._take_readings(tick, span_s):
                if punctual and (span_s > SHORTEST_SPAN_S or not stopping):
                    self._deliver(reading)
            if stopping:
                return
            tick += 1

    def _take_readings(self, tick: int, span_s: float) -> list[Reading]:
        """A GPU with no rows gets none: whether it is slow or down, the daemon judges."""
        lacks = dict.fromkeys(self._smi.unknown_fields, "this driver has no such field")
        with self._changed:
            return [
                watched.take_reading(tick, span_s, lacks, self._failing)
                for watched in self._watched.values()
                if watched.tally
            ]

    def _list_processes(self, schedule: Schedule) -> None:
        """A call of its own, since a loop would print nothing at all for "no processes"."""
        while True:
            try:
                answer = self._smi.call(rows.PROCESS_QUERY, "-i", ",".join(self._watched))
                found = rows.parse_processes(answer.lines)
                if answer.code != 0 and not found:
                    raise DriverError(f"nvidia-smi {answer.summary}")
            except DriverError as error:
                self._failing = {"processes": str(error)}
            else:
                self._failing = {}
                with self._changed:
                    for uuid, watched in self._watched.items():
                        watched.processes = found.get(uuid, ())
            lead_s = min(schedule.interval_s, 1.0)  # so that the list is fresh when it is used
            next_s = schedule.due(schedule.last_tick(now() + SLOW_S - lead_s) + 1) - lead_s
            if self._stop.wait(next_s - now()):
                return


def _start_thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="gpumond-smi", daemon=True)
    thread.start()
    return thread
