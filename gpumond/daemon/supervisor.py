"""Keeps the best source that works running, on a thread of its own."""

import dataclasses
import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpumond.daemon.selection import select, select_instances
from gpumond.daemon.settings import DaemonSettings
from gpumond.model.errors import DriverError, NoDriverError
from gpumond.model.faults import Faults
from gpumond.model.samples import SOURCE_TITLES, Gpu, GpuKey
from gpumond.sources.children import MAX_CHILDREN, Children
from gpumond.sources.nvml.source import NvmlSource
from gpumond.sources.schedule import Backoff, Schedule, now
from gpumond.sources.smi.source import SmiSource
from gpumond.sources.source import (
    Ended,
    GpuReading,
    Inventory,
    LayoutChanged,
    Source,
    SourceData,
    SourceOptions,
)

OPENERS: dict[str, Callable[[Children, SourceOptions], Source]] = {
    "nvml": NvmlSource,
    "smi": SmiSource,
}


@dataclass(frozen=True)
class Connected:
    """Readings now come from `source`. The cards keep their indices; MIG instances come and go."""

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
        self._layout_changed = False
        # Once a source has worked for this long, its earlier failures no longer count.
        self._stable_s = max(20.0, 2.5 * settings.interval_s)
        self._early_failures = 0
        self._delivered: dict[GpuKey, int] = {}
        self._switching = False
        self._causes: dict[str, str] = {}
        self._down: set[GpuKey] = set()
        self._closing = False
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="gpumond-supervisor", daemon=True).start()

    @property
    def slowness_s(self) -> float:
        return self._source.slowness_s if self._source else 0.0

    def note_health(self, gpu: Gpu, up: bool) -> None:
        if up == (gpu.key in self._down):
            with self._changed:
                if up:
                    self._down.discard(gpu.key)
                elif self._connection and any(gpu.key == g.key for g in self._connection.gpus):
                    self._down.add(gpu.key)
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
        return self._source is None or self._ended or self._layout_changed or bool(self._down)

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
        inventory, watched = candidate.inventory, self._connection.gpus
        offered = [gpu for gpu in self._to_watch(inventory) if gpu.uuid in inventory.answering]
        working = [gpu for gpu in watched if not self._ended and gpu.key not in self._down]
        if self._layout_changed:  # the new one may have fewer instances
            return _count_cards(offered) >= max(_count_cards(working), 1)
        preferred = self._kinds.index(candidate.name) < self._kinds.index(self._source.name)
        # Cards count before instances, which may have changed while no source was open.
        gain = _count_cards(offered) - _count_cards(working) or len(offered) - len(working)
        return gain > 0 or (gain == 0 and bool(working) and preferred)

    def _to_watch(self, inventory: Inventory) -> tuple[Gpu, ...]:
        """The selected cards, each followed by its selected instances."""
        selection, watched = self._settings.gpus, self._connection.gpus if self._connection else ()
        if self._connection:
            cards = _match_by_uuid([gpu for gpu in watched if not gpu.instance], inventory)
        else:
            found = [*inventory.gpus, *itertools.chain(*inventory.instances.values())]
            cards = select(selection, found, wait=self._settings.wait)
        gpus = []
        for card in cards:
            if card.uuid and card.uuid in inventory.instances:
                instances = select_instances(selection, card, inventory.instances[card.uuid])
            else:  # it does not answer, and may have them still
                instances = [gpu for gpu in watched if gpu.instance and gpu.index == card.index]
            gpus += [card, *(dataclasses.replace(gpu, index=card.index) for gpu in instances)]
        return tuple(gpus)

    def _await_interval_end(self) -> None:
        """Wait for the current source to finish its interval, which a switch would lose."""
        if self._connection is None:
            return
        gpus, schedule = self._connection.gpus, self._connection.schedule
        tick = schedule.last_tick(now()) + 1

        def is_over() -> bool:
            working = (gpu.key for gpu in gpus if gpu.key not in self._down)
            return self._ended or all(self._delivered.get(key, -1) >= tick for key in working)

        self._switching = True
        self._wait(schedule.due(tick) + schedule.grace_s - now(), is_over)
        self._switching = False

    def _switch_to(self, source: Source) -> None:
        gpus = self._to_watch(source.inventory)
        if self._connection is None:
            schedule = Schedule.starting_now(self._settings.interval_s)
        else:
            schedule = self._connection.schedule
        if self._source:
            self._source.close()
        with self._changed:
            self._source, self._ended, self._connected_s = source, False, now()
            self._down = {gpu.key for gpu in gpus if gpu.uuid not in source.inventory.answering}
            self._connection = Connected(source.name, gpus, schedule)
            self._layout_changed = False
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
        if isinstance(message, LayoutChanged):
            with self._changed:
                self._layout_changed = True
                self._down.update(message.removed)  # so that a switch does not wait for them
                self._changed.notify()
        elif isinstance(message, GpuReading):
            if message.first and message.values:
                title = SOURCE_TITLES[kind]
                self._faults.clear("ended", f"Sampling again, through {title}.")
                if kind == self._kinds[0]:
                    self._faults.clear("fallback", f"{title} works again, and is back in use.")
            self._delivered[message.key] = message.tick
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


def _count_cards(gpus: Sequence[Gpu]) -> int:
    return sum(gpu.instance is None for gpu in gpus)


def _match_by_uuid(watched: Sequence[Gpu], inventory: Inventory) -> tuple[Gpu, ...]:
    """The watched cards as a new source knows them, under their old indices."""
    by_uuid = {gpu.uuid: gpu for gpu in inventory.gpus if gpu.uuid}
    known = {gpu.uuid for gpu in watched}
    newcomers = {gpu.index: gpu for uuid, gpu in by_uuid.items() if uuid not in known}
    return tuple(
        dataclasses.replace(by_uuid.get(gpu.uuid, gpu), index=gpu.index)
        if gpu.uuid
        else newcomers.get(gpu.index, gpu)
        for gpu in watched
    )
