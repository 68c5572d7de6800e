"""One process's share of a timer: its parts, and how they start and stop."""

import contextlib
import functools
import sys
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gpumond.client import running
from gpumond.client.aggregate.aggregator import Aggregator
from gpumond.client.aggregate.consumer import Consumer
from gpumond.client.aggregate.points import PointMaker
from gpumond.client.aggregate.thread import ConsumerThread
from gpumond.client.aggregate.writer import JobWriter
from gpumond.client.cuda.torch_calls import is_tracing, loader_worker
from gpumond.client.out_of_memory import OutOfMemoryLog
from gpumond.client.probes.capture.capturer import Capturer
from gpumond.client.probes.health.watchdog import Watchdog
from gpumond.client.probes.workers import watch_workers
from gpumond.client.process import endings
from gpumond.client.process.idle import call_when_task_ends, is_daemon
from gpumond.client.process.inherit import is_child_starting
from gpumond.client.record.boundary import StepBoundary
from gpumond.client.record.budget import Budget
from gpumond.client.record.gc_pauses import GcWatch
from gpumond.client.record.marks import End, FinishedRegion, NewSource, Restart, Start
from gpumond.client.record.memory import MemoryProbe, read_levels
from gpumond.client.record.queue import MarkQueue
from gpumond.client.record.recorder import Recorder
from gpumond.client.record.steps import Stepper
from gpumond.client.record.tree import Tree
from gpumond.client.rest import Rest
from gpumond.client.results import Summary
from gpumond.client.settings import Configuration, Settings
from gpumond.client.system import System
from gpumond.client.warnings import Warnings
from gpumond.model.points import Ending, StepSource, standing_of
from gpumond.model.probes import Stacks

if TYPE_CHECKING:
    from gpumond.client.probes.sampling.sampler import Sampler

_LEVELS_EVERY_S = 0.5
_RESULTS_WAIT_S = 30.0
_FIRST_METRICS_WAIT_S = 0.05
# The warnings that tell of something which will never be in the log.
_LOSSES = ("find the log directory", "write logs", "keep statistics", "queue", "pending")


class Hooks:
    """What times a program that does not time itself. This one times nothing."""

    def catch_up(self) -> None:
        """Mark all the steps that have ended."""

    def finish(self) -> None:
        """End whatever is open."""


class Session:
    """It has no threads until the first region, and none after `close` until the next."""

    program_times_itself = False  # with the shared timer or one that logs; hooks then stand back

    def __init__(self, system: System, configuration: Configuration) -> None:
        self.system = system
        self.configuration = configuration
        self.enabled = configuration.is_enabled() or is_child_starting()  # `is_on` looks again
        self.warnings = warnings = Warnings()
        self.thread: ConsumerThread | None = None
        self.counted_names: set[str] = set()  # by the program; a callback does not count them too
        self.is_claimed = False  # it is running, and has heard from the program itself
        self.source: StepSource | None = None  # of its steps, while hooks do the timing
        self.hooks = Hooks()
        self.sampler: Sampler | None = None
        self._is_early = False  # it started in a child that had yet to inherit
        self._default_budget: float | None = None
        self._settings = Settings()
        self._outlived = endings.SeenError()

        queue = MarkQueue(system, warnings, self._on_backlog)
        self.recorder = recorder = Recorder(system, queue, warnings)
        self.boundary = StepBoundary(warnings)
        self.boundary.add("read memory", self.read_levels, _LEVELS_EVERY_S)
        self.stepper = Stepper(recorder, self.boundary)
        self._gc_watch = GcWatch(system, queue, self.stepper.is_training)
        self.points = PointMaker(system, recorder.streams, warnings)
        self._aggregator = Aggregator(self.points)
        self.rest = Rest(recorder, self.stepper)
        self._consumer = Consumer(
            system, queue, recorder.streams, self._aggregator, warnings, self.rest.is_resting
        )
        self._out_of_memory = OutOfMemoryLog(recorder, self._aggregator, warnings)
        self.capturer = Capturer(self)
        self.watchdog = Watchdog(self)
        if self.enabled:  # a loader's workers may start before the first region
            watch_workers()

    def is_on(self) -> bool:
        """Whether what the program does now is to be timed. If so, the threads are running."""
        if not self.enabled or is_tracing():
            return False
        if self._is_early and not is_child_starting():
            self._watch_tasks()
            self.configure({})
        if self.thread is None:
            self.enabled = self.configuration.is_enabled()  # GPUMOND_ENABLED may be new
            if self.enabled:
                self.start()
        return self.enabled

    def claim(self) -> bool:
        """`is_on()` for the program's own regions and steps. They replace all that hooks timed."""
        if not self.is_on():
            return False
        if not self.is_claimed:
            self.is_claimed = not self._is_early
            if self.configuration.is_shared or self._settings.logdir is not None:
                Session.program_times_itself = True
                for session in list(running.hooked):
                    session.change_source(None, None)
        return True

    def time_without_edits(self, source: StepSource, budget: float) -> bool:
        """`is_on()` for hooks, with the budget that holds unless the settings have one."""
        if self.program_times_itself or not self.is_on():
            return False
        running.hooked.add(self)
        self.change_source(source, budget)
        return True

    def change_source(self, source: StepSource | None, budget: float | None) -> None:
        earlier, self.source, self._default_budget = self.source, source, budget
        if source == earlier:
            return
        starts_over = standing_of(source) > standing_of(earlier)
        for start in reversed(list(self.recorder.open)) if starts_over else ():
            self.recorder.end(start, "cancelled")
        self.recorder.queue.marks.append(NewSource(source))
        self._apply(self._settings)
        if starts_over:
            self.recorder.step = None
            self.capturer.settle_anew()
            self.reset()

    def start(self) -> None:
        if sys.is_finalizing():  # a generator is being collected; starting a thread would hang
            return
        with self._aggregator.lock:
            if self.thread is not None:
                return
            running.sessions.add(self)
            watch_workers()
            endings.call_when_child_ends(running.at_exit)
            self._watch_tasks()
            self.note_going_on()
            settings = Settings()
            with self.warnings.isolating("find the log directory"):
                settings = self.configuration.resolve()
            self._apply(settings)
            early = self.watchdog.take_early_log()
            self.points.writer = early.hand_over(settings) if early else None
            if settings.logdir is not None and self.points.writer is None:
                with self.warnings.isolating("write logs"):
                    self.points.writer = JobWriter(self.system, settings.logdir, settings)
            queue = self.recorder.queue
            queue.room = self.system.wake_at
            thread = ConsumerThread(self._consumer, queue, self.warnings, self.system.poll_s)
            with self.warnings.isolating("start a thread"):
                thread.start()
                self._gc_watch.start()
                self._start_sampler(early.start_up.stacks() if early else {})
                self.capturer.start()
            self.stepper.begin_log()
            self.thread = thread
            self.watchdog.start()

    def configure(self, options: Mapping[str, Any]) -> None:
        self.configuration.update(options)
        self.enabled = self.configuration.is_enabled() or (is_child_starting() and not self.thread)
        if self.thread is not None:
            old, new = self._settings, self.configuration.resolve()
            if (old.logdir, old.run, old.rank) != (new.logdir, new.run, new.rank):
                running.stop_all([self], Ending())
            self._apply(new)
        elif self.configuration.names_hang_after():
            self.watchdog.start_early()

    def leave(self, start: Start, error: BaseException | None) -> End:
        """End a region that `error`, if there is one, is passing through."""
        if error is None or isinstance(error, GeneratorExit) or start not in self.recorder.open:
            return self.recorder.leave(start)
        self._out_of_memory.note(error, start)
        self.watchdog.failures.note(error, start)
        return self.recorder.leave(start, "raised")

    def summary(self) -> Summary:
        self._catch_up()
        with self._aggregator.lock:
            return Summary(self.points.totals())

    def history(self) -> list[FinishedRegion]:
        self._catch_up()
        with self._aggregator.lock:
            return list(map(FinishedRegion._make, self._aggregator.history))

    def metrics(self) -> dict[str, float]:
        if (thread := self.thread) is not None and not self.points.count:
            thread.run_pass(_FIRST_METRICS_WAIT_S)
        with self._aggregator.lock:
            return self.points.metrics()

    def reset(self) -> None:
        self.recorder.tree = Tree(self.warnings)
        self._apply(self._settings)
        self.stepper.begin_log()
        if self.thread is not None:
            self.recorder.queue.marks.append(Restart(keep_results=False))
            return
        with self._aggregator.lock:
            self._aggregator.obey(Restart(keep_results=False))

    def flush(self) -> bool:
        thread, left_until = self.thread, running.countdown()
        has_caught_up = True
        self.hooks.catch_up()
        if thread is not None:
            has_caught_up = thread.catch_up(left_until(self.system.gpu_deadline_s))
            with self.warnings.isolating("write logs"), self._aggregator.lock:
                self.points.write()
        writer = self.points.writer
        is_written = writer is None or writer.flush(left_until(self.system.disk_deadline_s))
        return has_caught_up and is_written and not any(map(self.warnings.get, _LOSSES))

    def end_task(self) -> None:
        with self.warnings.isolating("write logs"):
            self.hooks.finish()
            if self.rest.end_task():
                self.flush()

    def note_going_on(self) -> None:
        """An error that is being handled now has not ended the run: this is a second try."""
        self._outlived = endings.SeenError(sys.exc_info()[1])

    def error_under_way(self) -> BaseException | None:
        """As in a `finally` or an `except` clause, unless that merely ends a loop."""
        error = sys.exc_info()[1]
        if error is None or isinstance(error, StopIteration | StopAsyncIteration):
            return None
        return None if self._outlived.matches(error) else error

    def close(self, error: BaseException | None = None) -> None:
        """End the step that `step()` left open, write everything, and end the threads."""
        self.capturer.end_recording()
        if (failure := endings.failure_in(error) or endings.fatal_failure()) is not None:
            self.note_exit(failure)
        self.hooks.finish()
        if (step := self.stepper.open_step() or self.stepper.training_step) is not None:
            self.stepper.end_step(step)
        running.stop_all([self], endings.ending_of(failure))
        if self.recorder.innermost() is None:
            self.recorder.latest.set(None)  # or the context would keep the last region for ever

    def close_soon(self) -> None:
        """For a garbage collection, which can run on any thread, ours too, and must not wait."""
        if self in running.sessions and not sys.is_finalizing():
            with contextlib.suppress(RuntimeError):  # Python is exiting, which closes it too
                threading.Thread(target=self.close, name="gpumond-close").start()

    def note_exit(self, error: BaseException | None) -> None:
        """`steps()` never sees the error that ends its loop, and nothing ends a `step()`."""
        with self.warnings.isolating("end the log"):
            self.capturer.end_recording()
            self.hooks.catch_up()
            innermost = self.recorder.innermost() or self.stepper.training_step
            if error is not None and not self._out_of_memory.has_seen(error):
                self._out_of_memory.note(error, innermost)
            if error is not None and self.thread is not None:
                self.watchdog.log_failure(error)
            self.hooks.finish()
            self.stepper.abandon_step()

    def stop(self, ending: Ending) -> None:
        """Tell the thread to end the log, and to end. It does not wait."""
        thread, self.thread, self.is_claimed = self.thread, None, False
        running.sessions.discard(self)
        if thread is not None:
            self.watchdog.stop()
            self._gc_watch.stop()
            if self.sampler is not None:
                self.sampler.stop()
            thread.stop(functools.partial(self._aggregator.end_log, ending))

    def for_forked_child(self) -> "Session":
        """A new session, since the parent's threads, locks and GPUs are of no use there."""
        running.parents.add(self)
        self._gc_watch.stop()
        self.recorder.open.clear()
        return Session(self.system, self.configuration)

    def renew_budget(self) -> None:
        self.stepper.budget = None
        budget = self._settings.budget or self._default_budget
        if budget and not self.capturer.times_every_step:
            self.stepper.budget = Budget(budget, self.recorder, is_skipping=self.source is not None)

    def read_levels(self, step: int) -> None:
        levels = read_levels(self.system, self.recorder.streams.devices.values(), step)
        self.recorder.queue.marks.append(levels)
        self.capturer.trend.add(levels)

    def _start_sampler(self, start_up: Stacks) -> None:
        """What it finds is only for the log. A loader's workers are sampled by their parent."""
        self.sampler = None
        if self.system.runs_probes and self.points.writer and loader_worker() is None:
            from gpumond.client.probes.sampling.sampler import Sampler  # which takes psutil

            self.sampler = Sampler(self.recorder, self.stepper, self.warnings)
            self.sampler.start(start_up, takes_stacks=self._settings.stacks)

    def _watch_tasks(self) -> None:
        self._is_early = is_child_starting()
        with self.warnings.isolating("follow the pool's tasks"):
            self.rest.is_pool_worker = call_when_task_ends(running.at_task_end)
            self.rest.is_daemon = is_daemon() and not self.rest.is_pool_worker

    def _apply(self, settings: Settings) -> None:
        self._settings = settings
        if self.sampler is not None:
            self.sampler.takes_stacks = settings.stacks
        self.recorder.memory_probe = None
        if settings.memory != "off":
            self.recorder.memory_probe = MemoryProbe(self.system, settings, self.warnings)
        self.renew_budget()

    def _on_backlog(self, is_outside_capture: bool) -> None:
        if (thread := self.thread) is None:
            self.start()  # a region has outlived `close`
        else:
            thread.hurry(is_outside_capture)

    def _catch_up(self) -> None:
        self.hooks.catch_up()
        if (thread := self.thread) is not None and not thread.catch_up(_RESULTS_WAIT_S):
            self.warnings.begin(
                "incomplete",
                f"The GPU has not caught up in {_RESULTS_WAIT_S:.0f} s. These results lack the "
                "regions that it has yet to finish.",
            )
