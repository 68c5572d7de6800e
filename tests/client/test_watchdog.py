"""The watchdog, on a clock of the test's own. It looks when the test says, from a second thread."""

import contextlib
import signal
import sys
import threading

import pytest
import torch

from gpumond.client import Timer
from gpumond.client.probes.health import activity
from gpumond.client.probes.health.failures import exits_in, failure_of
from gpumond.model.errors import SettingError
from gpumond.model.health.heartbeats import Failure, HangEnded, Heartbeat, Stacks
from tests.client.support import logged, only_run, run_program, timer_on
from tests.standins.cuda import Cuda, Stream
from tests.support.waiting import wait_until


class Watched:
    def __init__(self, logdir, find_cuda=lambda: None, **options):
        self.now, self.logdir = 0.0, logdir
        system = {"clock": lambda: self.now, "watch_s": 3600, "find_cuda": find_cuda}
        self.timer = timer_on(**system)(logdir=logdir, run="job", **options)

    def stand_still(self, seconds, each_second=lambda: None, tick_s=1.0):
        """This thread waits, while the clock runs and the watchdog looks."""
        frame, is_over, waits_at = sys._getframe(), threading.Lock(), None

        def watch():
            try:
                wait_until(lambda: frame.f_lineno == waits_at)
                for _ in range(round(seconds / tick_s)):
                    self.now += tick_s
                    each_second()
                    self.timer.session.watchdog.look()
                    self.timer.session.points.writer.flush(60)
            finally:
                is_over.release()

        is_over.acquire()
        threading.Thread(target=watch, name="gpumond-test").start()
        waits_at = frame.f_lineno + 1
        is_over.acquire()

    def logged(self, kind):
        self.timer.flush()
        return logged(only_run(self.logdir), kind)


@pytest.fixture
def watched(logdir, monkeypatch):
    """Real CPU time would not fit the clock."""
    monkeypatch.setattr(activity, "_cpu_s", lambda thread: 0.0)
    monkeypatch.setattr(activity, "_use_by_children", lambda: (0.0, 0))
    with contextlib.ExitStack() as stack:

        def watched(**options):
            made = Watched(logdir, **options)
            stack.enter_context(made.timer)
            return made

        yield watched


def test_a_hang_is_logged_once_with_its_line_and_then_as_ended(watched):
    run = watched(hang_after="20s")
    for step in run.timer.steps(range(5)):
        run.timer.flush()
        with run.timer("log"):
            run.stand_still(45 if step == 3 else 1)
    (stacks,), (ended,) = run.logged(Stacks), run.logged(HangEnded)
    last = [beat for beat in run.logged(Heartbeat) if beat.is_overdue][-1]
    assert (last.step, last.region, last.stand.location.function) == (3, "log", "stand_still")
    assert last.stand.in_loop
    assert last.stand.location == stacks.threads[0].frames[0]
    assert ended.lasted_s == pytest.approx(45, abs=3)
    assert last.pace.step_ms == pytest.approx(1000)


def test_the_default_is_two_minutes_and_grows_with_the_run_s_pauses(watched):
    run, limits = watched(), []
    for seconds in run.timer.steps([10, 10, 60, 10]):
        run.stand_still(seconds)
        limits.append(run.logged(Heartbeat)[-1].hang_after_s)
    assert limits == [300, 120, 120, pytest.approx(180, abs=10)]
    assert run.logged(Stacks) == []


def test_time_in_which_the_process_was_suspended_does_not_count(watched):
    run = watched(hang_after=20)
    for step in run.timer.steps(range(2)):
        run.stand_still(6)
        run.stand_still(7200 * step, tick_s=3600)
    assert run.logged(Stacks) == []
    assert run.logged(Heartbeat)[-1].quiet_s < 20


@pytest.mark.parametrize("loop", ["steps", "step"])
def test_a_process_that_has_left_its_loop_is_idle(watched, loop):
    run = watched(hang_after=20)
    with run.timer("main"):
        for _ in run.timer.steps(range(3)) if loop == "steps" else range(3):
            if loop == "step":
                run.timer.step()
        run.stand_still(40)
    assert run.logged(Stacks) == []
    assert run.logged(Heartbeat)[-1].stand.is_idle


def test_a_hang_between_epochs_is_in_the_loop(watched):
    def epoch():
        for _ in run.timer.steps(range(3)):
            pass

    run = watched(hang_after=20)
    for _ in range(1):
        epoch()
        run.timer.flush()
        run.stand_still(25)
    assert len(run.logged(Stacks)) == 1


@pytest.mark.parametrize("megabytes", [0, 1])
def test_a_save_is_a_hang_only_if_it_writes_nothing(watched, tmp_path, megabytes):
    def write():  # on a thread of the program's, since the watchdog's own do not count
        save = (tmp_path / "weights").write_bytes
        (thread := threading.Thread(target=save, args=[bytes(megabytes << 20)])).start()
        thread.join()

    run = watched(hang_after=20)
    for _ in run.timer.steps(range(1)):
        with run.timer.phase("save"):
            run.stand_still(40, write)
    assert len(run.logged(Stacks)) == 1 - megabytes


@pytest.mark.parametrize(("in_phase", "hangs"), [(True, 0), (False, 1)])
def test_using_the_cpu_in_one_function_hangs_only_a_step(watched, monkeypatch, in_phase, hangs):
    run = watched(hang_after=20)
    monkeypatch.setattr(activity, "_cpu_s", lambda thread: run.now)
    for _ in run.timer.steps(range(1)):
        with run.timer.phase("eval") if in_phase else run.timer("log"):
            run.stand_still(40)
    assert len(run.logged(Stacks)) == hangs


@pytest.mark.parametrize("is_at_work", [True, False])
def test_a_gpu_that_does_not_drain_hangs_unless_it_is_given_work(watched, monkeypatch, is_at_work):
    cuda = Cuda(clock=lambda: 0.0)
    monkeypatch.setattr(Stream, "query", lambda stream: not stream.held, raising=False)
    run = watched(hang_after=20, find_cuda=cuda.finder())
    for _ in run.timer.steps(range(1)):
        with cuda.holding():
            run.stand_still(40, lambda: cuda.allocate(int(is_at_work)))
    assert [stacks.gpu_drained for stacks in run.logged(Stacks)] == [False] * (not is_at_work)
    assert cuda.violations == []


def test_off_leaves_the_heartbeat(watched, monkeypatch):
    monkeypatch.setenv("GPUMOND_HANG_AFTER", " Off ")
    run = watched()
    for _ in run.timer.steps(range(1)):
        run.stand_still(400, tick_s=2)
    assert run.logged(Stacks) == []
    assert run.logged(Heartbeat)[-1].hang_after_s is None


def test_a_bad_time_is_refused_in_code_and_said_once_in_a_variable(watched, monkeypatch, capsys):
    for value in ("soon", -1, True, float("inf")):
        with pytest.raises(SettingError, match="hang_after"):
            Timer(hang_after=value)
    monkeypatch.setenv("GPUMOND_HANG_AFTER", "soon")
    run = watched()
    for _ in run.timer.steps(range(1)):
        run.stand_still(10)
    assert capsys.readouterr().err.count("GPUMOND_HANG_AFTER='soon' is ignored") == 1
    assert run.logged(Heartbeat)[-1].hang_after_s == 300


class Broken(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 2:
            raise ValueError("shard 42 is corrupt\nits second line")
        return index


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("mode", "message"), [(0o755, "shard 42 is corrupt"), (0o1777, None)])
def test_a_failure_has_the_dataset_s_line_and_a_message_if_private(logdir, workers, mode, message):
    (logdir / "jobs").mkdir(parents=True)
    (logdir / "jobs").chmod(mode)
    loader = torch.utils.data.DataLoader(Broken(), num_workers=workers)
    with pytest.raises(ValueError, match="shard"), Timer(logdir=logdir) as timer:
        list(timer.steps(loader))
    (failure,) = logged(only_run(logdir), Failure)
    assert (failure.error, failure.message) == ("ValueError", message)
    assert (failure.step, failure.region, failure.worker) == (2, "data", 0 if workers else None)
    assert (failure.location.file, failure.location.function) == (__file__, "__getitem__")


def test_a_dead_worker_has_its_signal_and_no_line():
    killed = RuntimeError("DataLoader worker (pid 7) is killed by signal: Bus error. It is ...")
    with pytest.raises(RuntimeError) as caught:
        raise RuntimeError("DataLoader worker (pid(s) 7) exited unexpectedly") from killed
    for error in (killed, caught.value):
        assert (failure_of(error).worker_died, failure_of(error).location) == ("Bus error", None)


def test_a_program_that_raised_and_cannot_exit_hangs_with_the_line_that_raised():
    source = """
        import concurrent.futures, time
        from gpumond.client import timer

        def outlive():
            while not ((stand := timer.session.watchdog.progress.stand()) and stand.handling):
                time.sleep(0.01)
            print(stand.is_idle, stand.handling.location, stand.handling.message)

        timer.configure(hang_after=0.2)
        concurrent.futures.ThreadPoolExecutor().submit(outlive)
        for step in timer.steps(range(5)):
            1 / (3 - step)
        """
    assert run_program(source, status=1)[0] == "False train.py:13 None\n"


def test_no_thread_of_ours_takes_a_signal_that_the_program_waits_for():
    source = """
        import os, signal
        from gpumond.client import timer

        timer.configure(logdir="runs", hang_after=600)
        for _ in timer.steps(range(3)):
            pass
        timer.flush()
        print(signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]))
        os.kill(os.getpid(), signal.SIGTERM)
        print(int(signal.sigwait([signal.SIGTERM])))
        """
    assert run_program(source)[0] == f"set()\n{signal.SIGTERM:d}\n"


def test_the_early_watchdog_imports_nothing_while_the_compiler_works():
    source = """
        import sys, threading, time
        from gpumond.client import timer

        def note(event, arguments):
            if event == "import" and threading.current_thread().name.startswith("gpumond"):
                imported.append(arguments[0])

        def look(seconds):
            for _ in range(seconds):
                now[0] += 1
                thread = threading.Thread(target=timer.session.watchdog.look, name="gpumond-test")
                thread.start()
                thread.join()
            print(bool(imported))

        imported, now = [], [0.0]
        timer.session.system.clock, timer.session.system.watch_s = lambda: now[0], 3600
        sys.addaudithook(note)
        timer.configure(hang_after=100)
        exec("look(70)", {"__name__": "torch._dynamo.convert_frame", "look": look})
        look(10)
        """
    assert run_program(source, WORLD_SIZE="2", RANK="0")[0] == "False\nTrue\n"


def test_the_signal_of_a_process_of_mp_spawn_is_known():
    error = torch.multiprocessing.ProcessExitedException("gone", 1, 4242, -11, "SIGSEGV")
    assert exits_in(error).statuses == ((4242, -11),)


def test_the_jobs_directory_around_that_of_gpumond_run_counts_too(logdir):
    (logdir / "jobs").mkdir(parents=True)
    (logdir / "jobs").chmod(0o2775)
    with (
        pytest.raises(KeyError),
        Timer(logdir=logdir / "jobs/run") as timer,
        timer("a"),
        timer("b"),
    ):
        raise KeyError("secret")
    (failure,) = logged(only_run(logdir), Failure)
    assert (failure.message, failure.region) == (None, "a/b")


def test_a_long_message_shows_that_it_was_cut():
    message = failure_of(ValueError("word " * 100)).message
    assert (len(message), message[-11:]) == (300, " word [...]")
