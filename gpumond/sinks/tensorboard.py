"""Samples into the log directory."""

import dataclasses
from collections.abc import Sequence

from gpumond.logs import samples
from gpumond.logs.entries import Entry, Note, Record, Run
from gpumond.logs.spool import Spool
from gpumond.model.samples import Gpu, Sample
from gpumond.sinks.cards import OVERVIEW, event_texts, gpu_card


@dataclasses.dataclass
class _RunState:
    """Keeps what seldom changes, so that it is not built again for each sample."""

    run: Run
    measured_as: object = None
    card: Sequence[Note] = ()
    pids: Sequence[int] = ()
    processes: Sequence[Record] = ()
    standing: Sequence[Note] = (OVERVIEW,)

    def update(self, sample: Sample) -> None:
        changed = False
        measured_as = (sample.methods, sample.unavailable)
        if measured_as != self.measured_as and (sample.up or not self.card):
            self.measured_as, changed = measured_as, True
            self.card = (samples.gpu_record(sample), gpu_card(sample))
        if (
            sample.processes is not None
            and (pids := [p.pid for p in sample.processes]) != self.pids
        ):
            self.pids = pids
            self.processes, changed = [samples.process_record(p) for p in sample.processes], True
        if changed:
            self.standing = (OVERVIEW, *self.card, *self.processes)


class TensorBoardSink:
    def __init__(self, spool: Spool, interval_s: float) -> None:
        self._spool = spool
        self._interval_s = interval_s
        self._states: dict[tuple[Gpu | None, str], _RunState] = {}

    def write(self, sample: Sample) -> None:
        key = (sample.gpu, sample.source)
        if key not in self._states:
            self._states[key] = _RunState(samples.run_of(sample, self._interval_s))
        state = self._states[key]
        if sample.gpu:
            state.update(sample)
        notes: list[Note] = [*samples.records_of(sample), *event_texts(sample)]
        entry = Entry(sample.step, sample.wall_time, sample.values, notes, state.standing)
        self._spool.put(state.run, entry)

    def close(self, timeout_s: float) -> None:
        self._spool.close(timeout_s)
