import asyncio
import copy
import enum
import gc
import inspect
import mmap
import os
import pickle
import threading
import time
import weakref

import pytest

from gpumond.client import Timer
from gpumond.client.process.facts import read_rss, rss_reader
from gpumond.client.record import tree
from gpumond.model.errors import GpumondError, SettingError
from tests.client.support import counts, repeat, run_program, runs
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("no_cuda")


def test_importing_is_light_and_every_spelling_works(tmp_path):
    out, err = run_program("""
        import os, sys, threading
        import gpumond.client.timer
        print([m for m in sys.modules if m.startswith(("torch", "gpumond.daemon", "pynvml"))])
        print(threading.active_count(), os.listdir())
        from gpumond.client import timer
        from gpumond.client.timer import timer as same
        with gpumond.client.timer("x"):
            pass
        print(timer is same, timer.summary()["x"].count, "torch" in sys.modules)
    """)
    assert out.splitlines() == ["[]", "1 ['train.py']", "True 1 False"]
    assert err.count("\n") == 1
    assert str(tmp_path / "runs" / "jobs") in err


def test_without_cuda_a_region_has_host_time_and_rss(timer):
    with timer("load") as region:
        time.sleep(0.02)
        kept = mmap.mmap(-1, 64 << 20)  # malloc may give pages that earlier tests left resident
        kept[:: mmap.PAGESIZE] = b"x" * (len(kept) // mmap.PAGESIZE)
    result = region.result()
    assert region.done()
    assert result.host_ms >= 19
    assert result.rss_delta_mib == pytest.approx(len(kept) / 2**20, rel=0.2)
    assert (result.gpu_ms, result.lag_ms, result.cuda_delta_mib) == (None, None, None)


def test_nesting_makes_paths_and_a_slash_is_escaped(timer):
    with timer("forward"):
        for label in (
            "attention",
            "a/b",
            "a%2Fb",
            "bell\a",
            enum.Enum("E", {"A": "mlp"}, type=str).A,
        ):
            repeat(timer, label)
    inner = ["attention", "a%2Fb", "a%252Fb", "bell\\x07", "mlp"]
    assert list(timer.summary()) == [*(f"forward/{part}" for part in inner), "forward"]


def test_a_region_without_a_label_only_gives_its_result(timer, logdir):
    with timer("outer"), timer() as region:
        repeat(timer, "inner")
    assert region.result().host_ms > 0
    assert set(timer.summary()) == {"outer", "outer/inner"}
    with Timer(logdir=logdir / "other") as other:
        repeat(other, None)
    assert runs(logdir / "other") == {}


@pytest.mark.parametrize("error", [ValueError("boom"), KeyboardInterrupt()])
def test_a_region_that_raises_is_recorded_and_the_error_passes(timer, error):
    with pytest.raises(type(error)) as caught, timer("outer"), timer("inner"):
        raise error
    repeat(timer, "after")
    assert caught.value is error
    assert (error.__context__, vars(error)) == (None, {})
    raised = {path: region.raised for path, region in timer.summary().items()}
    assert raised == {"outer/inner": 1, "outer": 1, "after": 0}


def test_an_open_region_has_no_result(timer):
    with timer("x") as region:
        assert not region.done()
        with pytest.raises(GpumondError, match="has not ended"):
            region.result()


def test_one_region_can_be_entered_again_and_within_itself(timer):
    region = timer("x")
    for _ in range(2):
        with region, region:
            pass
    assert counts(timer) == {"x": 2, "x/x": 2}


def test_decorators_keep_the_function_and_default_to_its_name(timer):
    @timer("named")
    def add(a, b=1):
        """Adds."""
        return a + b

    @timer
    def bare():
        return add(1, b=2)

    assert bare() == 3
    assert (add.__name__, add.__doc__, str(inspect.signature(add))) == ("add", "Adds.", "(a, b=1)")
    assert counts(timer) == {"bare": 1, "bare/named": 1}


def test_a_decorated_generator_is_timed_only_while_it_runs(timer):
    @timer("produce")
    def echo():
        try:
            yield (yield 1)
        except KeyError:
            return "caught"

    generator = echo()
    assert next(generator) == 1
    repeat(timer, "consume")
    assert generator.send("back") == "back"
    with pytest.raises(StopIteration, match="caught"):
        generator.throw(KeyError())
    assert counts(timer) == {"produce": 3, "consume": 1}


def test_a_region_held_open_by_a_generator_does_not_capture_the_loop(timer):
    def batches():
        with timer("reading"):
            yield from range(3)

    for _ in timer.steps(batches()):
        repeat(timer, "forward")
    repeat(timer, "after")
    assert counts(timer) == {"data": 3, "data/reading": 1, "forward": 3, "step": 3, "after": 1}


def test_tasks_nest_on_their_own(timer):
    @timer("tokens")
    async def tokens():
        for token in range(2):
            await asyncio.sleep(0)
            yield token

    @timer("request")
    async def request():
        await asyncio.sleep(0.01)
        return [token async for token in tokens()]

    async def serve():
        return await asyncio.gather(*(request() for _ in range(5)))

    assert asyncio.run(serve()) == [[0, 1]] * 5
    assert counts(timer) == {"request": 5, "request/tokens": 15}
    assert timer.summary()["request"].host_ms.mean >= 9


def test_a_thread_per_request_loses_nothing(timer):
    shared = timer("request")

    def request():
        with shared:
            repeat(timer, "model", 200)

    threads = [threading.Thread(target=request) for _ in range(50)]
    with timer("serve"):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert counts(timer) == {"serve": 1, "request": 50, "request/model": 10_000}


def test_labels_beyond_the_limit_are_pooled_with_one_warning(timer, capsys):
    for number in range(tree.MAX_PATHS + 500):
        repeat(timer, f"step{number}")
    assert len(timer.summary()) == tree.MAX_PATHS + 1
    assert timer.summary()["(other)"].count == 500
    assert capsys.readouterr().err.count("Keep numbers out of labels") == 1


def test_deep_recursion_makes_a_bounded_tree(timer):
    @timer
    def down(depth):
        return depth and down(depth - 1)

    down(200)
    assert len(timer.summary()) == tree.MAX_DEPTH
    assert sum(counts(timer).values()) == 201


def test_disabled_the_program_runs_the_same(monkeypatch, tmp_path):
    monkeypatch.setenv("GPUMOND_ENABLED", "0")
    timer, threads = Timer(), set(threading.enumerate())
    double = timer("double")(lambda x: 2 * x)
    for item in timer.steps([21]):
        with timer.phase("eval"), timer("x") as region:
            timer.step()
            timer.count(samples=1)
            assert double(item) == 42
    assert (region.done(), region.result().host_ms, timer.flush()) == (True, None, True)
    assert (dict(timer.summary()), timer.metrics(), timer.history()) == ({}, {}, [])
    assert not set(threading.enumerate()) - threads
    assert not list(tmp_path.iterdir())
    timer.configure(enabled=True, logdir=None)
    double(1)
    assert counts(timer) == {"double": 1}


def test_disabling_by_variable_after_the_import_works(monkeypatch, tmp_path):
    timer = Timer()
    monkeypatch.setenv("GPUMOND_ENABLED", "false")
    for _ in timer.steps(range(3)):
        repeat(timer, "x")
    assert counts(timer) == {}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "misuse",
    [
        lambda timer: timer(""),
        lambda timer: timer(7),
        lambda timer: timer("x", device="gpu"),
        lambda timer: timer("x", device=-2),
        lambda timer: timer("x", stream=0),
        lambda timer: timer.phase(None),
        lambda timer: timer.step(-1),
        lambda timer: timer.step(1.5),
        lambda timer: timer.steps([], accumulate=0),
        lambda timer: timer.count(samples=float("nan")),
        lambda timer: timer.count(samples="3"),
        lambda timer: timer.configure(memory="yes"),
        lambda timer: timer.configure(budget=5),
        lambda timer: timer.configure(rank="0"),
        lambda timer: timer.configure(logdir=""),
        lambda timer: timer.print_report(unit="min"),
        lambda timer: timer.save("results.txt"),
    ],
)
def test_bad_arguments_say_what_to_give(timer, misuse):
    with pytest.raises(SettingError, match=r"Give|End it|not a torch"):
        misuse(timer)


def test_a_timer_can_be_held_by_what_is_copied_or_pickled(timer):
    repeat(timer, "x")
    assert copy.deepcopy({"timer": timer})["timer"] is timer
    with pickle.loads(pickle.dumps(timer)) as twin:
        repeat(twin, "y")
    assert counts(twin) == {"y": 1}


def test_a_dropped_timer_writes_its_log_and_ends_its_threads(logdir):
    threads = set(threading.enumerate())
    repeat(Timer(logdir=logdir), "x")
    wait_until(lambda: runs(logdir) and not set(threading.enumerate()) - threads)


def test_methods_of_every_kind_can_be_decorated_with_any_arguments(timer):
    class Model:
        @timer("static", device="cpu")
        @staticmethod
        def static(x):
            return x

        @timer.phase("eval")
        def evaluate(self):
            return self.static(1)

    assert Model().evaluate() == 1
    assert counts(timer) == {"eval": 1, "eval/static": 1}


def test_rss_is_read_where_there_is_no_proc(tmp_path):
    portable = rss_reader(os.getpid(), proc=tmp_path)
    assert portable().total == pytest.approx(read_rss().total, rel=0.1)


def test_the_program_s_variables_are_freed_without_a_collection(timer):
    class Weights:
        pass

    def train():
        weights = Weights()
        for _ in timer.steps(range(2)):
            for _ in timer.steps(range(2)):
                repeat(timer, "x")
        timer.step()
        return weakref.ref(weights)

    gc.disable()
    try:
        assert train()() is None
    finally:
        gc.enable()
