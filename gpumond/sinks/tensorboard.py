"""The sink that writes Samples to the log directory."""

import dataclasses
import math
from collections import deque
from collections.abc import Sequence

from gpumond.logs.entries import Entry, Note, Record, Run
from gpumond.logs.records import samples
from gpumond.logs.spool import Spool
from gpumond.model.metrics.catalogue import with_first_screen
from gpumond.model.samples import Gpu, Incident, Sample
from gpumond.sinks.tensorboard_tabs import OVERVIEW, event_texts, gpu_text

_TEXT_PERIOD_S = 60.0
_INCIDENTS_HELD = 200  # until the first sample


@dataclasses.dataclass
class _RunState:
    """A run's notes that seldom change, cached so that they are not built for each sample."""

    run: Run
    measured_as: object = None
    record: Sequence[Note] = ()
    card: Sequence[Note] = ()
    text_is_outdated: bool = False
    text_time: float = -math.inf
    pids: Sequence[int] = ()
    processes: Sequence[Record] = ()
    standing: Sequence[Note] = (OVERVIEW,)

    def update(self, sample: Sample) -> None:
        if self._update_gpu(sample) | self._update_processes(sample):
            self.standing = (OVERVIEW, *self.record, *self.text, *self.processes)

    def _update_gpu(self, sample: Sample) -> bool:
        """Methods can change with every sample. The record is always updated, the text rarely."""
        if self.record and not sample.up:
            return False
        measured_as = (sample.methods, sample.unavailable)
        changed = measured_as != self.measured_as
        if changed:
            self.measured_as, self.record = measured_as, [samples.gpu_record(sample)]
            self.text_is_outdated = True
        if self.text_is_outdated and abs(sample.wall_time - self.text_time) >= _TEXT_PERIOD_S:
            self.text, self.text_time = [gpu_text(sample)], sample.wall_time
            self.text_is_outdated, changed = False, True
        return changed

    def _update_processes(self, sample: Sample) -> bool:
        if sample.processes is None or (pids := [p.pid for p in sample.processes]) == self.pids:
            return False
        self.pids, self.processes = pids, [samples.process_record(p) for p in sample.processes]
        return True


class TensorBoardSink:
    def __init__(self, spool: Spool, interval_s: float) -> None:
        self._spool = spool
        self._interval_s = interval_s
        self._states: dict[tuple[Gpu | None, str], _RunState] = {}
        self._host: tuple[Run, int] | None = None  # with its last step
        self._announced: deque[Incident] = deque(maxlen=_INCIDENTS_HELD)

    def write(self, sample: Sample) -> None:
        key = (sample.gpu, sample.source)
        if key not in self._states:
            self._states[key] = _RunState(samples.run_of(sample, self._interval_s))
        state = self._states[key]
        if sample.gpu:
            state.update(sample)
        notes: list[Note] = [*samples.records_of(sample), *event_texts(sample)]
        scalars = with_first_screen(sample.values)
        entry = Entry(sample.step, sample.wall_time, scalars, notes, state.standing)
        self._spool.put(state.run, entry)
        if sample.removed:
            self._spool.release(self._states.pop(key).run)
        if sample.gpu is None:
            self._host = state.run, sample.step
            self._write_announced()

    def announce(self, incident: Incident) -> None:
        self._announced.append(incident)
        self._write_announced()

    def _write_announced(self) -> None:
        """To the host's run. They have a kind of their own, since an `incident` needs a GPU."""
        while self._host and self._announced:
            (run, step), incident = self._host, self._announced.popleft()
            fields = {name: getattr(incident, name) for name in ("kind", "alert", "job", "message")}
            notes = [Record("job_incident", fields)]
            self._spool.put(run, Entry(step, incident.wall_time, {}, notes, (OVERVIEW,)))

    def close(self, timeout_s: float) -> None:
        self._spool.close(timeout_s)
