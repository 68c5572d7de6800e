"""Keeps the best source that works running, on a thread of its own."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpumond.daemon.selection import select
from gpumond.daemon.settings import DaemonSettings
from gpumond.model.errors import DriverError, NoDriverError
from gpumond.model.faults import Faults
from gpumond.model.samples import SOURCE_TITLES, Gpu
from gpumond.sources.children import MAX_CHILDREN, Children
from gpumond.sources.nvml.source import NvmlSource
from gpumond.sources.schedule import Backoff, Schedule, now
from gpumond.sources.smi.source import SmiSource
from gpumond.sources.source import Ended, GpuReading, Inventory, Source, SourceData, SourceOptions

OPENERS: dict[str, Callable[[Children, SourceOptions], Source]] = {
    "nvml": NvmlSource,
    "smi": SmiSource,
}


@dataclass(frozen=True)
class Connected:
    """Readings now come from `source`. The GPUs keep the indices that they had at first."""

    source: str
    gpus: tuple[Gpu, ...]
    schedule: Schedule


Message = Connected | SourceData | Exception


class Supervisor:
    def __init__(
        self,
        settings: DaemonSettings,
        children: Children,
        faults: Faults,
        post: Callable[[Message], None],
    ) -> None:
        self._settings = settings
        self._options = SourceOptions(settings.interval_s, settings.gpm)
        self._children = children
        self._faults = faults
        self._post = post
        self._kinds = [kind for kind in OPENERS if settings.source in ("auto", kind)]
        self._source: Source | None = None
        self._connection: Connected | None = None
        self._connected_s = now()
        self._ended = False
        # Once a source has worked for this long, its earlier failures no longer count.
        self._stable_s = max(20.0, 2.5 * settings.interval_s)
        self._early_failures = 0
        self._delivered: dict[int, int] = {}
        self._switching = False
        self._causes: dict[str, str] = {}
        self._down: set[int] = set()
        self._closing = False
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="gpumond-supervisor", daemon=True).start()

    @property
    def slowness_s(self) -> float:
        return self._source.slowness_s if self._source else 0.0

    def note_health(self, index: int, up: bool) -> None:
        if up == (index in self._down):
            with self._changed:
                self._down ^= {index}
                self._changed.notify()

    def close(self, timeout_s: float) -> None:
        """Have the source deliver its partial interval, then close it."""
        self._faults = Faults(lambda message: None)  # closing the source is not a fault
        if source := self._source:
            source.finish(timeout_s)
            source.close()
        with self._changed:
            self._closing = True
            self._changed.notify()

    def _is_degraded(self) -> bool:
        return self._source is None or self._ended or bool(self._down)

    def _run(self) -> None:
        try:
            self._supervise()
        except Exception as error:  # noqa: BLE001 - raised again on the daemon's own thread
            self._post(error)

    def _supervise(self) -> None:
        repairs, upgrades = Backoff(0.5, 60.0), Backoff(2.0, 300.0)
        while not self._closing:
            if self._is_degraded():
                self._find_better_source()
                self._wait(repairs.next_wait_s(), lambda: False)
            elif self._source and self._source.name != self._kinds[0]:
                if not self._wait(upgrades.next_wait_s(), self._is_degraded):
                    self._find_better_source()
                    if now() - self._connected_s > self._stable_s:
                        repairs.reset()
            elif not self._wait(self._stable_s, self._is_degraded):
                repairs.reset()
                upgrades.reset()

    def _wait(self, timeout_s: float, until: Callable[[], bool]) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._closing or until(), timeout_s)

    def _find_better_source(self) -> None:
        """Keeps the current source until a better one is open, since reopening it may fail."""
        last = self._source.name if self._source else None
        current = None if self._ended else last
        tried_last = last if self._ended and self._early_failures >= 2 else None
        if current and len(self._children.pids()) > MAX_CHILDREN // 2:
            return  # earlier candidates are stuck; keep room to replace the current source
        for kind in sorted(self._kinds, key=lambda kind: kind == tried_last):
            if kind == current and not self._is_degraded():
                return
            try:
                candidate = OPENERS[kind](self._children, self._options)
            except DriverError as error:
                self._causes[kind] = str(error)
                continue
            if self._is_better(candidate):
                self._await_interval_end()
            if self._is_better(candidate):
                self._switch_to(candidate)
                return
            candidate.close()
            if kind == current:
                return
        if self._connection is None:
            self._post(NoDriverError(dict(self._causes)))

    def _is_better(self, candidate: Source) -> bool:
        if self._closing or self._connection is None or self._source is None:
            return not self._closing
        gpus = _match_by_uuid(self._connection.gpus, candidate.inventory)
        offered = sum(gpu.uuid in candidate.inventory.answering for gpu in gpus)
        working = 0 if self._ended else len(gpus) - len(self._down)
        preferred = self._kinds.index(candidate.name) < self._kinds.index(self._source.name)
        return offered > working or (offered == working > 0 and preferred)

    def _await_interval_end(self) -> None:
        """Wait for the current source to finish its interval, which a switch would lose."""
        if self._connection is None:
            return
        gpus, schedule = self._connection.gpus, self._connection.schedule
        tick = schedule.last_tick(now()) + 1

        def is_over() -> bool:
            working = (gpu.index for gpu in gpus if gpu.index not in self._down)
            return self._ended or all(self._delivered.get(i, -1) >= tick for i in working)

        self._switching = True
        self._wait(schedule.due(tick) + schedule.grace_s - now(), is_over)
        self._switching = False

    def _switch_to(self, source: Source) -> None:
        if self._connection is None:
            gpus = select(self._settings.gpus, source.inventory.gpus, wait=self._settings.wait)
            schedule = Schedule.starting_now(self._settings.interval_s)
        else:
            gpus = _match_by_uuid(self._connection.gpus, source.inventory)
            schedule = self._connection.schedule
        if self._source:
            self._source.close()
        with self._changed:
            self._source, self._ended, self._connected_s = source, False, now()
            self._down = {gpu.index for gpu in gpus if gpu.uuid not in source.inventory.answering}
        self._connection = Connected(source.name, gpus, schedule)
        self._say_fallback(source.name)
        self._post(self._connection)
        source.watch(gpus, schedule, self._deliver)

    def _say_fallback(self, kind: str) -> None:
        if kind != (best := self._kinds[0]):
            cause = self._causes.get(best, "it gives less")
            why = f"{SOURCE_TITLES[best]} cannot be used ({cause})"
            self._faults.begin("fallback", f"{why}; using {SOURCE_TITLES[kind]} instead.")

    def _deliver(self, message: SourceData | Ended) -> None:
        assert self._source
        kind = self._source.name
        if isinstance(message, Ended):
            self._note_failure(kind, message.cause)
            return
        self._post(message)
        if isinstance(message, GpuReading):
            if message.first and message.values:
                title = SOURCE_TITLES[kind]
                self._faults.clear("ended", f"Sampling again, through {title}.")
                if kind == self._kinds[0]:
                    self._faults.clear("fallback", f"{title} works again, and is back in use.")
            self._delivered[message.index] = message.tick
            if self._switching:
                with self._changed:
                    self._changed.notify()

    def _note_failure(self, kind: str, cause: str) -> None:
        self._faults.begin("ended", f"Lost {SOURCE_TITLES[kind]}: {cause}. Reopening.")
        with self._changed:
            early = now() - self._connected_s < self._stable_s
            self._early_failures = self._early_failures + 1 if early else 0
            self._causes[kind], self._ended = cause, True
            self._changed.notify()


def _match_by_uuid(watched: Sequence[Gpu], inventory: Inventory) -> tuple[Gpu, ...]:
    """The watched GPUs as a new source knows them, under their old indices."""
    by_uuid = {gpu.uuid: gpu for gpu in inventory.gpus if gpu.uuid}
    known = {gpu.uuid for gpu in watched}
    newcomers = {gpu.index: gpu for uuid, gpu in by_uuid.items() if uuid not in known}
    return tuple(
        dataclasses.replace(by_uuid.get(gpu.uuid, gpu), index=gpu.index)
        if gpu.uuid
        else newcomers.get(gpu.index, gpu)
        for gpu in watched
    )
