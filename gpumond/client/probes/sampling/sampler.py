"""The thread that samples the training thread's stack, and runs the slower probes in between."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from gpumond.client.cuda.queues import QueueProbe
from gpumond.client.cuda.torch_calls import awaits_first_batch, worker_pids
from gpumond.client.probes.frames import location_of, note_loop
from gpumond.client.probes.sampling.compiles import CompileWatch
from gpumond.client.probes.sampling.core_wait import time_preempted_s
from gpumond.client.probes.sampling.datasets import in_dataset, sample_method
from gpumond.client.probes.sampling.late_samples import BLOCKING_CALLS, LateSamples
from gpumond.client.probes.sampling.resources import ResourceMeter
from gpumond.client.probes.sampling.setup import SetupWatch, loader_iterator
from gpumond.client.probes.sampling.ticks import Ticks
from gpumond.client.probes.stacks import Folder, at_work, fold_worker, module_of
from gpumond.client.probes.workers import worker_stacks
from gpumond.client.process.facts import read_facts
from gpumond.client.process.idle import is_at_prompt
from gpumond.client.process.signals import signals_blocked
from gpumond.client.process.threads import Frame, running_threads, stack_of
from gpumond.client.record.marks import Message, Sample, SourceFile, Start
from gpumond.client.record.recorder import Recorder
from gpumond.client.record.steps import Stepper
from gpumond.client.warnings import Warnings
from gpumond.logs.disk.source_files import digest_of, read_source
from gpumond.model.locations import Location
from gpumond.model.probes import Stack, Stacks
from gpumond.model.region_stats import Site

_WARM_UP_STEPS = 2
_BEGINNING_KNOWN_TO_S = 0.02
_IDLE_GAP_S = 0.5  # with stacks off
_RESOURCES_GAP_S, _RESOURCES_LONGEST_GAP_S = 0.5, 60.0
_RESOURCES_SHARE = 0.001  # of one core
_RESOURCES_IN_A_SHORT_RUN = 10  # each time that its length doubles, whatever they cost
_WORKERS_GAP_S = 0.05
_WORKERS_WAIT_S = 0.02
_IDLE_WORKER = Stack("worker", "", "other", None)
_NO_SITE = Site("")


class Sampler:
    """It only reads, and what it finds goes the way of all marks."""

    def __init__(self, recorder: Recorder, stepper: Stepper, warnings: Warnings) -> None:
        self.takes_stacks = True
        self._recorder = recorder
        self._stepper = stepper
        self._warnings = warnings
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="gpumond-sampler", daemon=True)
        self._starter = threading.get_ident()
        self._queues = QueueProbe(recorder.streams)
        self._folder = Folder()
        self._late = LateSamples(lambda: time_preempted_s(threading.get_ident()))
        self._setup = SetupWatch()
        self._compiles = CompileWatch()
        self._start_up: Stacks = {}
        self._files: set[str] = set()
        self._began = time.time()
        self._process_began = read_facts().began + _BEGINNING_KNOWN_TO_S
        self._meter = ResourceMeter()
        self._resources_due = self._workers_asked = -math.inf

    def start(self, start_up: Stacks, *, takes_stacks: bool) -> None:
        """From the program's thread, at its first region or step."""
        self.takes_stacks = takes_stacks
        self._start_up = start_up if takes_stacks else {}
        note_loop(sys._getframe(1))
        with signals_blocked():
            self._thread.start()

    def stop(self) -> None:
        self._stopped.set()

    def join(self, timeout_s: float) -> None:
        if self._thread.is_alive():
            self._thread.join(timeout_s)

    def _run(self) -> None:
        ticks = Ticks(self._stopped)
        self._send(self._setup.setup)
        self._try("sample the stack", self._send_start_up)
        while (weight_s := ticks.wait(is_in_steps=self._is_in_steps())) is not None:
            if self.takes_stacks:
                self._try("sample the stack", self._sample, weight_s, ticks)
            else:
                self._stopped.wait(_IDLE_GAP_S)
            self._try("follow the compiler", self._note_compiles)
            self._try("measure the job's CPU and memory", self._read_resources)

    def _is_in_steps(self) -> bool:
        return self._stepper.steps_begun > _WARM_UP_STEPS and self._stepper.is_training()

    def _try(self, doing: str, probe: Callable[..., None], *args: object) -> None:
        try:
            probe(*args)
        except Exception as error:  # noqa: BLE001 - each probe fails alone
            self._warnings.failed(doing, error)

    def _send(self, message: Message) -> None:
        if not self._recorder.queue.is_full:
            self._recorder.queue.marks.append(message)

    def _send_start_up(self) -> None:
        for stack, spent in self._start_up.items():
            self._send(Sample(0.0, spent.ms, stack, may_be_in_step=False))
            self._note_files(stack)

    def _sample(self, weight_s: float, ticks: Ticks) -> None:
        now, (thread, region) = self._recorder.clock(), self._training_thread()
        if not (frames := _frames_of(thread)):
            return
        is_queue_empty, is_training = self._is_queue_empty(frames), self._stepper.is_training()
        site = region.node.site if region else _NO_SITE
        stack = self._folder.fold(frames)._replace(region=site.path, is_queue_empty=is_queue_empty)
        is_free = is_queue_empty is False or stack.call in BLOCKING_CALLS
        ticks.charge(holds_up_the_loop=not is_free)
        if not stack.own and (not is_training or is_at_prompt()):
            return  # a notebook rests, or a pool's worker between tasks
        iterator = loader_iterator(thread, frames) if stack.activity == "data" else None
        if iterator is not None:
            stack = in_dataset(stack, location_of(at_work(frames)[0]), sample_method(iterator))
        if awaits_first_batch(iterator):
            stack = stack._replace(activity="first_batch")
        placed = self._late.placed(stack, ticks.late_s)
        if placed != stack:
            now -= ticks.late_s
        self._send(Sample(now, weight_s * 1e3, placed, may_be_in_step=site.phase is None))
        self._note_files(stack)
        if self._stepper.training_step and site.phase is None:
            self._look_at_setup(thread, frames, stack, iterator if is_training else None)
        if is_training and (workers := worker_pids(iterator)):
            method = sample_method(iterator)
            del iterator  # or it might be we who shut its workers down
            self._sample_workers(workers, method)

    def _look_at_setup(self, thread: int, frames: list[Frame], stack: Stack, iterator: Any) -> None:
        watch, before, device = self._setup, self._setup.setup, self._recorder.streams.first_device
        if iterator is not None:
            watch.look_at_loader(iterator)
        if self._stepper.steps_begun > _WARM_UP_STEPS and stack.activity == "loader_start":
            watch.look_for_restart(frames)
        if self._stepper.is_training():
            watch.look(thread, frames, stack.activity, None if device is None else device.index)
        if watch.setup is not before:
            self._send(watch.setup)

    def _training_thread(self) -> tuple[int, Start | None]:
        """With its innermost open region."""
        step, regions = self._stepper.training_step, list(self._recorder.open)
        thread = step.thread if step else regions[0].thread if regions else self._starter
        own = (each for each in reversed(regions) if each.thread == thread and each.node.label)
        return thread, next(own, None)

    def _is_queue_empty(self, frames: list[Frame]) -> bool | None:
        """A graph capture may be about to begin, which a query would destroy."""
        if any(frame.f_code.co_name == "capture_begin" for frame in frames[:2]):
            return None
        try:
            return self._queues.is_empty()
        except Exception:  # noqa: BLE001 - after a fault on the GPU; the consumer tells of that
            return None

    def _sample_workers(self, pids: frozenset[int], method: Location | None) -> None:
        if time.monotonic() - self._workers_asked < _WORKERS_GAP_S:
            return
        self._workers_asked = time.monotonic()
        for worker in worker_stacks(_WORKERS_WAIT_S):
            if worker.frames and worker.pid in pids:
                stack = _IDLE_WORKER if worker.is_idle else fold_worker(worker.frames)
                stack = in_dataset(stack, worker.frames[0][0], method)
                self._send(Sample(0.0, _WORKERS_GAP_S * 1e3, stack, may_be_in_step=False))
                self._note_files(stack)

    def _note_files(self, stack: Stack) -> None:
        """One that has changed since the process began may not be what runs."""
        for file in {location.file for location in stack.own} - self._files:
            self._files.add(file)
            source = read_source(file)
            if source is not None and os.path.getmtime(file) <= self._process_began:
                self._send(SourceFile(file, digest_of(source)))

    def _note_compiles(self) -> None:
        for each in self._compiles.new_compiles(self._recorder.step):
            self._send(each)

    def _read_resources(self) -> None:
        step = self._stepper.training_step
        self._meter.core_wait.follow(step.thread if step and self._is_in_steps() else None)
        if time.monotonic() < self._resources_due:
            return
        self._resources_due = time.monotonic() + _RESOURCES_LONGEST_GAP_S  # if this fails
        began = time.thread_time()
        if resources := self._meter.read(self._recorder.step):
            self._send(resources)
        affordable_s = (time.thread_time() - began) / _RESOURCES_SHARE
        early_s = (time.time() - self._began) / _RESOURCES_IN_A_SHORT_RUN
        gap_s = max(min(affordable_s, early_s, _RESOURCES_LONGEST_GAP_S), _RESOURCES_GAP_S)
        self._resources_due = time.monotonic() + gap_s


def _frames_of(thread: int) -> list[Frame]:
    """On a GPU, backward runs in a thread of autograd's, which counts as a part of this one."""
    frames = stack_of(thread)
    if frames and module_of(frames[0]).startswith("torch.autograd"):
        started = {each.ident for each in threading.enumerate() if "Dummy" not in each.name}
        for other in set(running_threads()) - started:
            return stack_of(other) + frames
    return frames
