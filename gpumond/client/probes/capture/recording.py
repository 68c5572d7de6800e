"""One try at a capture: a step to warm the profiler up, and then the steps that it records."""

import contextlib
import functools
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from gpumond.client.cuda import profiler_calls
from gpumond.client.cuda.torch_calls import in_backward
from gpumond.client.patches import Patches
from gpumond.client.probes.capture.allocations import Allocations, MemoryTrend
from gpumond.client.probes.capture.line_marks import LineMarks
from gpumond.client.probes.capture.profiler import Profiler
from gpumond.client.probes.capture.regions import Annotations, annotating
from gpumond.client.record.recorder import Recorder
from gpumond.client.warnings import Warnings
from gpumond.model.captures import DEFAULT_STEPS, LineMemory
from gpumond.model.region_stats import Site
from gpumond.model.trace_marks import STEP_PREFIX

# A step that takes both this long and so many times as long as the ones before is given up.
_LONG_STEP_S, _LONG_STEP_TIMES = 5.0, 20
# torch takes up to a second to hand over and write the events of so many autograd nodes. It holds
# the GIL meanwhile, so another thread would not help.
_MOST_NODES = 2_000
_MOST_PYTHON_PER_NODE = 20  # Hugging Face's Llama has 17 events, with checkpointing
_TOO_LONG_A_PAUSE = "the pause would have been too long"
_STEP = object()


@dataclass(frozen=True)
class Recorded:
    """What came of a try."""

    first_step: int | None
    steps: int  # whole ones. If it was cut, the trace may hold a part of another
    trace: Path | None  # in a temporary directory of its own
    pause_ms: float
    memory: tuple[LineMemory, ...]
    cut_by: str | None

    def discard(self) -> None:
        if self.trace is not None:
            shutil.rmtree(self.trace.parent, ignore_errors=True)


class Recording:
    """It is cut short by whatever should not run under the profiler, and keeps its whole steps."""

    current: ClassVar["Recording | None"] = None

    def __init__(
        self,
        recorder: Recorder,
        warnings: Warnings,
        steps: int,
        on_end: Callable[[Recorded], None],
        *,
        takes_phases: bool,
    ) -> None:
        self.is_pausing = False  # the program waits for the profiler, and not for its GPU
        self._recorder = recorder
        self._warnings = warnings
        self._wanted = steps
        self._on_end = on_end
        self._takes_phases = takes_phases
        self._thread = threading.get_ident()
        self._devices = list(recorder.streams.devices.values())
        self._profiler = Profiler(self._devices)
        self._lines = LineMarks(warnings, self._at_each_line)
        self._annotations = Annotations()
        self._allocations: Allocations | None = None
        self._patches = Patches()
        self._first_step: int | None = None  # None during the warm-up
        self._steps = 0
        self._nodes_before = profiler_calls.autograd_nodes()
        self._is_shortened = False
        self._pause_s = self._longest_step_s = self._deadline = 0.0
        self._cut_by: str | None = None

    def begin(self, trend: MemoryTrend, step_s: float) -> None:
        """Between two steps, of which the first took `step_s`."""
        with self._pausing():
            self._profiler.prepare()
            Recording.current = self
            self._watch_for_cuts()
            with self._warnings.isolating("record the allocator's stacks"):
                self._begin_allocations(trend)
        self._begin_step(step_s)

    def step_ended(self, step: int, step_s: float) -> None:
        if threading.get_ident() != self._thread or not self._can_wait_for_gpu():
            return
        if self._cut_by is not None:
            self._end()
            return
        if self._first_step is None:
            self._start(step + 1)
        else:
            self._steps += 1
        self._annotations.end(_STEP)
        if self._steps == self._wanted:
            self._end()
        else:
            self._annotations.begin(_STEP, f"{STEP_PREFIX}{step + 1}")
            self._begin_step(step_s)

    def cut(self, cause: str) -> None:
        """End it now or, where the profiler cannot be stopped, at the next chance."""
        if Recording.current is not self or self.is_pausing:
            return
        self._cut_by = self._cut_by or cause
        # Autograd's engine would put the profiler's state back when it returns.
        if threading.get_ident() == self._thread and not in_backward() and self._can_wait_for_gpu():
            self._end()

    def _watch_for_cuts(self) -> None:
        def cutting(cause: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.cut(cause)
            return original(*args, **kwargs)

        for owner, name in profiler_calls.starts_of_profilers():
            self._patches.wrap(owner, name, functools.partial(cutting, "another profiler began"))
        for owner, name in profiler_calls.starts_of_compiling():
            self._patches.wrap(owner, name, functools.partial(cutting, "torch.compile set to work"))
        self._patches.enter_context(
            annotating(self._recorder, self._annotations, self._before_region, self._warnings)
        )

    def _begin_allocations(self, trend: MemoryTrend) -> None:
        devices = [device for device in self._devices if device.has_counters]
        if any(map(trend.is_rising_or_full, devices)) and not profiler_calls.keeps_stacks():
            self._allocations = Allocations(devices, self._lines.own_files)
            self._allocations.start()

    def _begin_step(self, last_step_s: float) -> None:
        self._longest_step_s = max(self._longest_step_s, last_step_s)
        limit_s = max(_LONG_STEP_S, _LONG_STEP_TIMES * self._longest_step_s)
        self._deadline = time.monotonic() + limit_s
        self._lines.start()

    def _start(self, first_step: int) -> None:
        self._lines.stop()
        nodes = profiler_calls.autograd_nodes() - self._nodes_before
        self._shorten_to_fit(nodes)
        self._profiler.wait_for_gpu()
        with self._pausing():
            if self._allocations is not None:
                with self._warnings.isolating("record the allocator's stacks"):
                    self._allocations.note_first_step()
            self._profiler.start(with_stacks=self._can_afford_stacks(nodes))
        self._first_step, self._annotations.is_on = first_step, True

    def _shorten_to_fit(self, nodes: int) -> None:
        """By the warm-up step's nodes, on which the replicas of a model agree without talking."""
        fitting = max(_MOST_NODES // max(nodes, 1), 1)
        if fitting < self._wanted <= DEFAULT_STEPS:
            self._wanted, self._is_shortened = fitting, True

    def _can_afford_stacks(self, nodes: int) -> bool:
        """torch would record each call of a tokenizer, say. The line marks need no stacks."""
        steps = min(self._wanted, DEFAULT_STEPS)
        return self._lines.events <= _MOST_PYTHON_PER_NODE * max(nodes, _MOST_NODES / steps)

    def _at_each_line(self) -> None:
        if self._cut_by is not None or time.monotonic() > self._deadline:
            self.cut("a step took far longer than the others, or the loop ended")

    def _before_region(self, site: Site) -> None:
        if site.kind == "phase" and not self._takes_phases:
            self.cut(f"the phase {site.path!r} began")
        elif site.role == "backward" and self._allocations and self._first_step is None:
            with self._pausing():
                self._allocations.note_peak()

    def _end(self) -> None:
        Recording.current, self._annotations.is_on = None, False
        self._lines.stop()
        self._patches.close()
        trace = None
        memory: tuple[LineMemory, ...] = ()
        with self._warnings.isolating("end a capture"):
            self._annotations.end_all()
            self._profiler.wait_for_gpu()
        with self._pausing():
            try:
                trace = self._stop_profiler()
            except Exception as error:  # noqa: BLE001 - the rest has to be undone all the same
                self._cut_by = f"torch's profiler failed ({error})".splitlines()[0]
            self._profiler.release()
            with self._warnings.isolating("record the allocator's stacks"):
                memory = self._end_allocations()
        pause_ms, steps = round(self._pause_s * 1e3, 1), self._steps if trace else 0
        cut_by = self._cut_by or (_TOO_LONG_A_PAUSE if self._is_shortened else None)
        self._on_end(Recorded(self._first_step, steps, trace, pause_ms, memory, cut_by))

    def _stop_profiler(self) -> Path | None:
        """The trace goes to a local disk first, since the log's may stall."""
        self._profiler.stop()
        if not self._steps:
            return None
        trace = Path(tempfile.mkdtemp(prefix="gpumond-capture-"), "trace.json")
        try:
            self._profiler.export(trace)
        except BaseException:
            shutil.rmtree(trace.parent, ignore_errors=True)
            raise
        return trace

    def _end_allocations(self) -> tuple[LineMemory, ...]:
        """In the middle of a step, its activations would pass for growth."""
        if self._allocations is None:
            return ()
        try:
            return self._allocations.lines(self._steps) if self._cut_by is None else ()
        finally:
            self._allocations.stop()

    def _can_wait_for_gpu(self) -> bool:
        """Not while the program captures a CUDA graph."""
        try:
            return not any(d.api.torch_cuda.is_current_stream_capturing() for d in self._devices)
        except RuntimeError:  # after a fault on the GPU
            return True

    @contextlib.contextmanager
    def _pausing(self) -> Iterator[None]:
        began, self.is_pausing = time.monotonic(), True
        try:
            yield
        finally:
            self._pause_s += time.monotonic() - began
            self.is_pausing = False


def _before_fork() -> None:
    """A DataLoader's new workers would be profiled for as long as they live."""
    if Recording.current is not None:
        Recording.current.cut("the program forked")


def _after_fork() -> None:
    Recording.current = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
