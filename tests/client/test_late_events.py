"""The GPU logic, on the stand-in."""

import threading
import time

import pytest

from gpumond.client.record import memory
from gpumond.logs.entries import Entry, Header, Run
from gpumond.logs.layout import gpu_run
from gpumond.logs.writer import RunWriter
from gpumond.model.points import OutOfMemory
from tests.client.support import calls, counts, header_of, logged, only_run, repeat, runs, timer_on
from tests.standins.cuda import Cuda, OutOfMemoryError, uuid_of
from tests.support.logs import values
from tests.support.waiting import wait_until


def test_a_result_is_a_future(cuda, timer):
    with cuda.holding():
        cuda.launch(200)
        with timer("forward") as region:
            cuda.launch(40)
        assert not region.done()
        assert timer.metrics() == {}
        with pytest.raises(TimeoutError):
            region.result(timeout=0.01)
    assert region.result().gpu_ms >= 39.99
    assert region.done()


def test_a_slow_stream_does_not_hold_up_the_result_of_another(cuda, timer):
    slow = cuda.Stream()
    with cuda.holding(slow):
        with timer("slow", stream=slow) as behind:
            pass
        assert repeat(timer, "quick").result().gpu_ms is not None
        assert not behind.done()


def test_lag_tells_a_busy_gpu_from_a_starved_one(cuda, timer):
    starved = repeat(timer, "starved").result()
    with timer("busy") as region:
        cuda.launch(300)
    busy = region.result()
    assert busy.lag_ms == pytest.approx(busy.gpu_ms - busy.host_ms, abs=100)
    assert starved.lag_ms < 100 < busy.lag_ms


def test_events_are_pooled(cuda, timer):
    for _ in range(20):
        repeat(timer, "x", 50).result()
    assert cuda.events_made < 200


def test_a_pooled_event_is_recorded_on_its_own_gpu_whichever_is_current(cuda, timer):
    cuda.touch(1)
    for _ in range(3):
        with timer("x", device=1) as region:
            cuda.launch(20, cuda.current_stream(1))
        assert region.result().gpu_ms >= 20


def test_self_time_leaves_out_only_what_ran_on_the_same_stream(cuda, timer):
    side = cuda.Stream()
    with timer("outer"):
        cuda.launch(100)
        with timer("inner"):
            cuda.launch(30)
        with timer("side", stream=side):
            cuda.launch(50, side)
    summary = timer.summary()
    outer = summary["outer"].gpu_ms
    assert outer.self_total == pytest.approx(outer.total - summary["outer/inner"].gpu_ms.total)
    assert summary.total_gpu_ms == outer.total


def test_regions_that_overlap_on_a_stream_are_flagged(cuda, timer):
    def elsewhere(label, stream):
        def run():
            with timer(label, stream=stream):
                pass

        thread = threading.Thread(target=run)
        thread.start()
        thread.join()

    with timer("alone"), timer("nested"):
        elsewhere("other stream", cuda.Stream())
    with timer("shared"):
        elsewhere("same stream", None)
    flagged = {path for path, region in timer.summary().items() if region.overlapped}
    assert flagged == {"shared", "same stream"}


def test_each_physical_gpu_has_its_run(cuda, timer, logdir, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, 3")
    cuda.touch(1)
    for _ in timer.steps(range(3)):
        with timer("first"), timer("second", device="cuda:1"), timer("host", device="cpu"):
            assert cuda.current_device() == 0
    timer.close()
    found = runs(logdir)
    assert calls(found["rank0-gpu_3"]) == {"first/second": 3}
    assert set(calls(found["rank0-gpu_5"])) == {"step", "data", "first", "first/second/host"}
    assert header_of(found["rank0-gpu_3"]).gpu_uuid == uuid_of(1)
    assert values(found["rank0-gpu_3"], "calls/first/second")[-1] == 1


def test_the_daemons_number_for_a_gpu_wins(cuda, timer, logdir, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", uuid_of(0))
    writer = RunWriter(logdir)
    writer.write(Run(gpu_run(6), Header("gpu", "host", 6, uuid_of(0))), Entry(0, time.time()))
    writer.close()
    repeat(timer, "x")
    timer.close()
    assert header_of(runs(logdir)["rank0-gpu_6"]).gpu_index == 6


@pytest.mark.parametrize("private_calls", [True, False])
@pytest.mark.parametrize("in_use", [(), (1,)])
def test_no_context_is_opened(monkeypatch, timer, in_use, private_calls):
    cuda = Cuda(in_use=in_use).install(monkeypatch.setattr, private_calls=private_calls)
    with timer("unused", device=0) as unused:
        pass
    assert repeat(timer, "x", 3).result().device == (1 if in_use else None)
    assert unused.result().gpu_ms is None
    timer.close()
    assert cuda.contexts == set(in_use)


def test_what_a_capture_hides_is_counted_and_not_invented(cuda, timer):
    repeat(timer, "x")
    with timer("around"), cuda.capture() as captured:
        repeat(timer, "inside", 2)
        timer.summary()
        with cuda.stream(cuda.Stream()), timer("named", stream=captured):
            pass
    summary = timer.summary()
    assert (summary["around/inside"].count, summary["around/inside"].gpu_ms) == (2, None)
    assert summary["around/named"].gpu_ms is None
    assert summary["around"].gpu_ms.measured == 1


def test_without_relaxed_mode_events_are_read_only_at_boundaries(limited):
    cuda = Cuda()
    timer = limited(poll_s=0.01, find_cuda=cuda.finder(with_driver=False))
    repeat(timer, "x").result()
    with cuda.holding():
        repeat(timer, "x")
        with cuda.capture():
            repeat(timer, "captured")
            time.sleep(0.2)  # twenty polls
    wait_until(lambda: repeat(timer, "x") and "gpu_ms/x" in timer.metrics())
    assert cuda.violations == []
    assert timer.summary()["x"].lag_ms is None


def test_a_failing_gpu_leaves_host_times_and_one_warning(cuda, timer, capsys):
    with cuda.holding():
        repeat(timer, "x")
        with timer("x"):
            cuda.error = RuntimeError("CUDA error: device-side assert triggered\nmore")
        repeat(timer, "x", 5)
    region = timer.summary()["x"]
    assert (region.count, region.host_ms.measured, region.gpu_ms) == (7, 7, None)
    assert capsys.readouterr().err.count("Cannot time the GPU") == 1


def test_pending_events_are_capped(cuda, limited, capsys):
    timer = limited(max_pending=100)
    with cuda.holding():
        for _ in range(30):
            assert not repeat(timer, "x", 100).done()
    region = timer.summary()["x"]
    assert (region.count, region.gpu_ms.measured) == (3000, 100)
    assert cuda.events_made < 1000
    assert capsys.readouterr().err.count("too far behind") == 1


def test_behind_a_hung_driver_regions_are_still_counted(cuda, limited, monkeypatch, capsys):
    timer = limited(max_queued=3000)
    released = threading.Event()
    monkeypatch.setattr("tests.standins.cuda.Event.query", lambda event: released.wait())
    repeat(timer, "x", 20_000)
    released.set()
    assert timer.summary()["x"].count == 20_000
    assert capsys.readouterr().err.count("only counted") == 1


def test_closing_behind_a_hung_kernel_keeps_host_times(cuda, limited, logdir):
    timer = limited(gpu_deadline_s=0.05)
    cuda.hang()
    region = repeat(timer, "x", 3)
    assert not timer.flush()
    timer.close()
    assert calls(only_run(logdir)) == {"x": 3}
    assert region.result().gpu_ms is None


def test_out_of_memory_is_logged_at_once_and_once(cuda, timer, logdir):
    cuda.allocate(700)
    with cuda.holding():
        for _ in range(2):
            with pytest.raises(OutOfMemoryError), timer("forward"), timer("attention"):
                raise OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
            wait_until(lambda: runs(logdir))
        first = logged(only_run(logdir), OutOfMemory)[0]
    assert (first.regions, first.allocator.allocated_mib) == (["forward", "forward/attention"], 700)
    timer.close()
    assert len(logged(only_run(logdir), OutOfMemory)) == 2


def spike(cuda, mib):
    cuda.allocate(mib)
    cuda.allocate(-mib)


def test_a_peak_is_given_only_when_it_is_known(cuda, timer):
    peaks = []
    for mib in (100, 40, 0, 150):
        with timer("x") as region:
            spike(cuda, mib)
        peaks.append(region.result().cuda_peak_mib)
    assert peaks == [100, None, 0, 150]
    assert cuda.peak_resets == 0


def test_exact_peaks_hold_for_nested_regions(cuda, timer):
    timer.configure(exact_peaks=True)
    spike(cuda, 1000)
    for _ in range(30):
        with timer("outer"):
            spike(cuda, 300)
            cuda.allocate(20)
            with timer("inner"):
                spike(cuda, 100)
    outer, inner = timer.summary()["outer"], timer.summary()["outer/inner"]
    assert (outer.cuda_peak_mib.mean, inner.cuda_peak_mib.mean) == (300, 100)
    assert (outer.cuda_delta_mib.mean, outer.cuda_peak_mib.measured) == (20, 30)


def test_memory_of_short_regions_is_sampled_at_no_fixed_period(cuda):
    with timer_on(max_memory_gap=16)(logdir=None) as timer:
        for number in range(8000):
            with timer("x"):
                cuda.allocate(1000 if number == 0 else number % 2)
    read = [each.occurrence for each in timer.history() if each.cuda_delta_mib is not None]
    delta = timer.summary()["x"].cuda_delta_mib
    assert read[: memory.FIRST_OCCURRENCES] == list(range(memory.FIRST_OCCURRENCES))
    assert delta.measured == len(read) < 2000
    assert {occurrence % 16 for occurrence in read} == set(range(16))
    assert delta.mean == pytest.approx(5000 / 8000, abs=0.15)


@pytest.mark.parametrize(
    ("mode", "ms", "read"), [("always", 0, 20), ("off", 0, 0), ("auto", 50, 20)]
)
def test_memory_modes(cuda, timer, mode, ms, read):
    timer.configure(memory=mode)
    for _ in range(20):
        with timer("x") as region:
            cuda.launch(ms)
        region.result()
    assert sum(each.cuda_delta_mib is not None for each in timer.history()) == read
    assert counts(timer) == {"x": 20}
