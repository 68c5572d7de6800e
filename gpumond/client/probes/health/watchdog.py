"""The thread that writes a process's heartbeat, and its stacks when progress stops."""

import os
import threading
from dataclasses import replace
from typing import TYPE_CHECKING

from gpumond.client import running
from gpumond.client.aggregate.writer import JobWriter
from gpumond.client.cuda.torch_calls import loader_worker
from gpumond.client.probes.calls import calls_of
from gpumond.client.probes.health.early import (
    EarlyLog,
    has_begun_training,
    is_compiler_at_work,
    is_rank,
)
from gpumond.client.probes.health.failures import Failures, calls_in, exits_in
from gpumond.client.probes.health.patience import Patience
from gpumond.client.probes.health.progress import Progress
from gpumond.client.process import endings
from gpumond.client.process.inherit import is_child_starting
from gpumond.client.process.signals import signals_blocked
from gpumond.client.warnings import say
from gpumond.logs.live.processes import OomKills
from gpumond.model.health.heartbeats import HangEnded, Heartbeat, Stacks, beat_interval_s
from gpumond.model.points import Ending

if TYPE_CHECKING:
    from gpumond.client.session import Session


class Watchdog:
    """It runs while its session does, and before that where it is started early."""

    def __init__(self, session: "Session") -> None:
        self.progress = Progress(session)
        self.failures = Failures()
        self._patience = Patience()
        self._session = session
        self._pid = os.getpid()
        self._oom_kills = OomKills()
        self._lock = threading.RLock()  # around writing, so that nothing follows a stop
        self._thread: threading.Thread | None = None
        self._stopped: threading.Event | None = None  # of the thread, while that runs
        self._early: EarlyLog | None = None
        self._knows_parent = self._has_logged_stacks = False
        self._watched_s = self._next_beat_s = 0.0

    def start_early(self) -> None:
        """Ahead of the first region, since a job can hang while its ranks find each other."""
        session = self._session
        if self._thread is None and session.thread is None and session.configuration.is_enabled():
            self._early = EarlyLog(session)
            self._start_thread()
            endings.call_before_exit(self._at_early_exit)

    def take_early_log(self) -> EarlyLog | None:
        """For the session, which is starting."""
        with self._lock:
            early, self._early = self._early, None
        return early

    def start(self) -> None:
        self._watched_s = self._next_beat_s = 0.0
        if self._session.points.writer is None or loader_worker() is not None:
            self.stop()
        elif self._stopped is None:
            self._start_thread()

    def stop(self) -> None:
        """It does not wait for the thread."""
        with self._lock:
            if self._stopped is not None:
                self._stopped.set()
            self._stopped = None

    def join(self, timeout_s: float) -> None:
        if self._thread is not None and self._thread.is_alive():
            self._thread.join(timeout_s)

    def look(self) -> None:
        session, patience, progress = self._session, self._patience, self.progress
        patience.setting = session.configuration.hang_after(session.warnings)
        patience.has_steps = progress.loop.at_step_end is not None
        self._watched_s += patience.pass_time(session.system.clock())
        is_due = self._watched_s >= self._next_beat_s or patience.has_news
        is_left_alone = not self._may_train() if self._early else session.rest.is_resting()
        if progress.has_new_marks() or is_left_alone:
            progress.probe.latest = None
            self._note_progress()
        elif is_due and (patience.is_worth_a_look or progress.probe.latest):
            if progress.is_getting_on():
                self._note_progress()
        if is_due:
            self._next_beat_s = self._watched_s + beat_interval_s(patience.hang_after_s)
            self._oom_kills.seconds_since_last()
            if not is_left_alone:
                self._beat()
        if early := self._early:
            early.start_up.look(progress.thread, session.system.clock())

    def log_failure(self, error: BaseException) -> None:
        failure = self.failures.describe(error, self.progress.step)
        failure = replace(failure, oom_kill_ago_s=self._oom_kills.seconds_since_last())
        with self._lock:
            if writer := self._writer(may_begin=True):
                writer.note_failure(self._session.recorder.streams.first_device, failure)

    def _start_thread(self) -> None:
        stopped = self._stopped = threading.Event()
        self._patience.restart(self._session.system.clock())
        self._thread = threading.Thread(
            target=self._run, args=[stopped], name="gpumond-watchdog", daemon=True
        )
        with self._session.warnings.isolating("start a thread"), signals_blocked():
            self._oom_kills.seconds_since_last()
            self._thread.start()

    def _run(self, stopped: threading.Event) -> None:
        while not stopped.wait(self._session.system.watch_s or self._patience.look_every_s):
            with self._session.warnings.isolating("watch for hangs"):
                self.look()

    def _note_progress(self) -> None:
        lasted_s = self._patience.note_progress()
        if self._has_logged_stacks:
            self._has_logged_stacks = False
            self._write(self._heartbeat(), HangEnded(round(lasted_s, 1)))

    def _heartbeat(self) -> Heartbeat:
        patience, progress = self._patience, self.progress
        return Heartbeat(
            step=progress.step,
            region=progress.region,
            quiet_s=round(patience.quiet_s, 2),
            hang_after_s=patience.hang_after_s and round(patience.hang_after_s, 2),
            stand=progress.stand() if patience.quiet_s else None,
        )

    def _beat(self) -> None:
        """A process that is idle hangs only if other ranks wait for it, which it cannot know."""
        heartbeat, stacks = self._heartbeat(), None
        is_news = heartbeat.is_overdue and not self._has_logged_stacks
        if is_news and heartbeat.stand and (not heartbeat.stand.is_idle or self._is_rank()):
            stacks, self._has_logged_stacks = self.progress.stacks(), True
        self._write(heartbeat, stacks, may_begin=stacks is not None or self._is_worth_a_run())

    def _is_worth_a_run(self) -> bool:
        """A short run, or a short start-up, gets no directory for the sake of a heartbeat."""
        hang_after_s = self._patience.hang_after_s
        if self._early:
            is_long = self._watched_s >= (hang_after_s or 0.0) / 2
            return is_long and self._is_rank() and not is_compiler_at_work()
        is_long = self._watched_s >= beat_interval_s(hang_after_s)
        return is_long and bool(self._session.recorder.open)

    def _write(
        self, heartbeat: Heartbeat, news: Stacks | HangEnded | None, *, may_begin: bool = False
    ) -> None:
        with self._lock:
            if self._stopped is not None and (writer := self._writer(may_begin=may_begin)):
                device = self._session.recorder.streams.first_device
                writer.beat(device, heartbeat, news, may_begin=may_begin)

    def _writer(self, *, may_begin: bool) -> JobWriter | None:
        if self._early is None:
            return self._session.points.writer
        if may_begin:
            self._early.begin()
        return self._early.writer

    # Before the session

    def _is_rank(self) -> bool:
        return is_rank(calls_of(self.progress.thread))

    def _may_train(self) -> bool:
        if is_child_starting():
            return False
        if not self._knows_parent:
            self._knows_parent = True
            endings.call_when_child_ends(self._at_early_exit)
        if self._is_superseded():
            self._end_early(Ending())
            return False
        if (early := self._early) is None or early.writer:  # silence would look like a hang
            return True
        calls = calls_of(self.progress.thread)
        is_on = self._patience.hang_after_s and self._session.configuration.is_enabled()
        return bool(is_on) and (is_rank(calls) or has_begun_training(calls))

    def _is_superseded(self) -> bool:
        """By a timer of the program's own. A DataLoader's worker is watched by its parent."""
        has_own_timer = self._session.program_times_itself or running.sessions - {self._session}
        return bool(has_own_timer) or loader_worker() is not None

    def _end_early(self, ending: Ending) -> None:
        with self._lock:
            early, self._early = self._early, None
            if early is not None:
                self.stop()
                early.end(ending)

    def _at_early_exit(self) -> None:
        if self._early is None or os.getpid() != self._pid:
            return
        with self._session.warnings.isolating("end the log"):
            error = endings.failure_under_way()
            if error and self._session.configuration.is_enabled() and not self._is_superseded():
                self._log_early_failure(error, self._early)
            self._end_early(endings.ending_of(error))

    def _log_early_failure(self, error: BaseException, early: EarlyLog) -> None:
        calls = calls_in(error)
        if exits := exits_in(error):
            from gpumond.logs.launchers import log_exits  # which takes 0.1 s to import

            if logdir := self._session.configuration.resolve().logdir:
                ago_s = self._oom_kills.seconds_since_last()
                log_exits(logdir, replace(exits, oom_kill_ago_s=ago_s), say)
        elif early.writer or is_rank(calls) or has_begun_training(calls):
            self.log_failure(error)
