"""What only real hardware can show. Run these alone: they compare GPU times."""

import copy
import ctypes
import json
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpumond.client import Timer, benchmark, profile_modules, profile_ops
from gpumond.client.cuda.api import find_cuda
from gpumond.client.cuda.streams import Event
from gpumond.model.points import OutOfMemory
from tests.client.support import (
    calls,
    counts,
    header_of,
    logged,
    only_run,
    repeat,
    run_program,
    runs,
)

pytestmark = pytest.mark.gpu
MIB = 2**20


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.ones(1, device="cuda").add_(1)
    torch.cuda.synchronize()
    return torch


@pytest.fixture
def busy(torch):
    """Queues a kernel of about so many milliseconds."""

    def cycles_ms(cycles):
        began = time.perf_counter()
        torch.cuda._sleep(cycles)
        torch.cuda.synchronize()
        return (time.perf_counter() - began) * 1e3

    cycles_ms(100_000_000)
    cycles_per_ms = 100_000_000 / cycles_ms(100_000_000)
    return lambda ms: torch.cuda._sleep(int(ms * cycles_per_ms))


def megabytes(torch, mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def test_gpu_ms_is_within_two_percent_of_a_synchronized_clock(torch, busy, timer):
    synchronized = []
    for _ in range(20):
        began = time.perf_counter()
        busy(10)
        torch.cuda.synchronize()
        synchronized.append((time.perf_counter() - began) * 1e3)
    for _ in range(20):
        with timer("kernel"):
            busy(10)
    ours = statistics.median(each.gpu_ms for each in timer.history())
    print(f"gpu_ms {ours:.3f}, synchronized {statistics.median(synchronized):.3f}")
    assert ours == pytest.approx(statistics.median(synchronized), rel=0.02)


def test_a_region_does_not_wait_and_its_lag_says_how_far_behind_the_gpu_was(torch, busy, timer):
    idle = repeat(timer, "idle", 20).result()
    with timer("long") as region:
        busy(500)
    assert not region.done()
    assert not torch.cuda.current_stream().query()
    result = region.result()
    print(f"lag: idle {idle.lag_ms:.3f}, behind {result.lag_ms:.2f} of {result.gpu_ms:.2f}")
    assert result.lag_ms == pytest.approx(result.gpu_ms - result.host_ms, abs=1)
    assert idle.lag_ms < 1


def test_lag_is_known_though_the_gpu_is_never_idle(torch, timer):
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    for _ in timer.steps(range(300)):
        with timer("product") as region:
            matrix @ matrix
    left = time.perf_counter()
    timer.metrics()
    torch.cuda.synchronize()
    behind_ms = (time.perf_counter() - left) * 1e3
    assert region.result().lag_ms == pytest.approx(behind_ms, abs=3)


def test_the_run_names_the_physical_gpu(torch, timer, logdir):
    repeat(timer, "x")
    timer.close()
    header = header_of(only_run(logdir))
    assert header.gpu_uuid == f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    assert only_run(logdir).name == f"rank0-gpu_{header.gpu_index}"


def test_a_side_stream_is_timed_on_its_own(torch, busy, timer):
    side = torch.cuda.Stream()
    with timer("main"), timer("side", stream=side), torch.cuda.stream(side), timer("current"):
        busy(50)
    summary = timer.summary()
    assert summary["main/side"].gpu_ms.total == pytest.approx(50, rel=0.2)
    assert summary["main/side/current"].gpu_ms.total == pytest.approx(50, rel=0.2)
    assert summary["main"].gpu_ms.total < 25


def test_pooled_events_serve_a_thread_that_has_no_context_yet(torch, busy, timer):
    repeat(timer, "warm", 4).result()
    with ThreadPoolExecutor(1) as pool:
        region = pool.submit(timer("x").__enter__).result()
        busy(50)
        pool.submit(region.__exit__, None, None, None).result()
    assert region.result().gpu_ms == pytest.approx(50, rel=0.2)


def test_the_driver_refuses_an_event_in_another_context(torch):
    """As with another GPU current, whose default stream has the same handle as this one's."""
    event = Event(torch.cuda.Event(enable_timing=True), torch.cuda.current_stream())
    driver = find_cuda().driver
    record, context = driver.function("cuEventRecord"), ctypes.c_void_p()
    assert driver.function("cuCtxCreate_v2")(ctypes.byref(context), 0, 0) == 0
    status = record(event, None)
    assert driver.function("cuCtxDestroy_v2")(context) == 0
    assert status != 0
    assert record(event, None) == 0


def test_memory_deltas_and_exact_nested_peaks(torch, logdir):
    with Timer(logdir=logdir, exact_peaks=True) as timer, timer("outer") as outer:
        megabytes(torch, 300)
        with timer("inner") as inner:
            megabytes(torch, 100)
            kept = megabytes(torch, 20)
    assert (outer.result().cuda_peak_mib, inner.result().cuda_peak_mib) == (300, 100)
    assert outer.result().cuda_delta_mib == inner.result().cuda_delta_mib == len(kept) / MIB


def test_the_rng_the_cache_and_the_peak_counter_are_left_alone(torch, timer):
    megabytes(torch, 64)

    def state():
        return torch.cuda.memory_stats(), torch.cuda.get_rng_state().tolist()

    before = state()
    for _ in timer.steps(range(50)):
        repeat(timer, "x")
    timer.close()
    assert state() == before


def test_regions_in_and_around_a_capture(torch, timer):
    x, graph = torch.zeros(1024, device="cuda"), torch.cuda.CUDAGraph()
    repeat(timer, "before", 100)
    with timer("around"), torch.cuda.graph(graph), timer("inside"):
        x += 1
        timer.summary()  # makes our thread query events in mid-capture
    with timer("replay"):
        graph.replay()
    summary = timer.summary()
    assert x.sum().item() == 1024
    assert (summary["around/inside"].count, summary["around/inside"].gpu_ms) == (1, None)
    assert summary["around"].gpu_ms.total > 0 < summary["replay"].gpu_ms.total


def test_captures_survive_another_thread_that_times_regions(torch, timer):
    x, stop = torch.zeros(1024, device="cuda"), threading.Event()
    side = torch.cuda.Stream(priority=-1)

    def serve():
        while not stop.is_set():
            with Timer(logdir=None) as fresh:  # makes new events, threads and anchors
                repeat(fresh, "request", 5).result()
            with timer("request", stream=side) as region:
                pass
            region.result()

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        for _ in range(30):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                x += 1
                time.sleep(0.01)
            graph.replay()
    finally:
        stop.set()
        thread.join()
    request = timer.summary()["request"]
    assert x[0].item() == 30
    assert request.gpu_ms.measured == request.count > 0


def test_regions_in_and_around_compiled_cuda_graphs(torch, timer):
    @torch.compile(fullgraph=True, backend="cudagraphs")
    def compiled(x):
        with timer("inside"):
            return x.sin() + 1

    x = torch.randn(1024, device="cuda")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in timer.steps(range(6)):
            with timer("around"):
                assert torch.allclose(compiled(x), x.sin() + 1)
    assert counts(timer) == {"step": 6, "data": 6, "around": 6}


def test_out_of_memory_is_on_disk_when_the_error_arrives(torch, timer, logdir):
    with pytest.raises(torch.OutOfMemoryError), timer("forward"), timer("attention"):
        megabytes(torch, 2**22)
    (failure,) = logged(only_run(logdir), OutOfMemory)
    assert failure.regions == ["forward", "forward/attention"]
    assert failure.allocator.ooms >= 1


def test_cuda_is_never_initialised_and_workers_and_exit_are_safe(logdir):
    out, err = run_program("""
        import atexit, time
        atexit.register(lambda: print("exit", time.monotonic() - ended < 5))
        import torch
        from gpumond.client import timer

        class Data(torch.utils.data.Dataset):
            def __len__(self): return 8
            @timer("decode")
            def __getitem__(self, index): return index

        with timer("setup"), timer("asked", device=0):
            pass
        timer.flush()
        print("initialised", torch.cuda.is_initialized())
        torch.ones(1, device="cuda")
        for batch in timer.steps(torch.utils.data.DataLoader(Data(), num_workers=1)):
            with timer("forward"):
                batch.cuda()
        with timer("long"):
            torch.cuda._sleep(12_000_000_000)  # over 5 s at any clock
        ended = time.monotonic()
    """)
    assert out.split() == ["initialised", "False", "exit", "True"], err
    found = {name.partition("_")[0]: calls(run) for name, run in runs(logdir).items()}
    assert found["rank0-worker0-cpu"] == {"decode": 8}
    assert found["rank0-gpu"] == {"step": 8, "data": 8, "forward": 8, "long": 1}


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_profilers_change_no_bit(torch, reentrant):
    from tests.client.models import Awkward, identical, outcome

    model = Awkward(reentrant=reentrant).cuda()
    plain = outcome(model, "cuda")
    with profile_modules(model) as modules:
        assert identical(outcome(model, "cuda"), plain)
    with profile_ops() as ops:
        assert identical(outcome(model, "cuda"), plain)
    assert modules.summary()["backward/shared"].gpu_ms.measured == 4
    assert ops.summary()["backward/mm"].gpu_ms.total > 0


def test_profile_modules_finds_the_heavy_module_without_waiting(torch, busy):
    sizes = {"light": (256, 8192), "heavy": (8192, 8192), "head": (8192, 256)}
    model = torch.nn.Sequential()
    for name, size in sizes.items():
        model.add_module(name, torch.nn.Linear(*size, device="cuda"))
    x = torch.randn(8192, 256, device="cuda")
    model(x).sum().backward()
    whole = benchmark(lambda: model(x).sum().backward(), repeats=3, warmup=1).gpu_ms.median
    with profile_modules(model) as profile:
        busy(300)
        model(x).sum().backward()
        assert not torch.cuda.current_stream().query()
    ms = {path: region.gpu_ms.total for path, region in profile.summary().items()}
    assert ms["forward"] + ms["backward"] == pytest.approx(whole, rel=0.1)
    assert ms["backward/heavy"] == pytest.approx(2 * ms["forward/heavy"], rel=0.2)
    assert ms["backward/heavy"] > 10 * ms["backward/light"] > 0


@pytest.mark.parametrize("kernel", ["product", "small product", "sum"])
def test_benchmark_agrees_with_triton(torch, kernel):
    do_bench = pytest.importorskip("triton.testing").do_bench
    size = {"product": 4096, "small product": 1536, "sum": 8192}[kernel]
    x = torch.randn(size, size, device="cuda")
    work = (lambda: x + x) if kernel == "sum" else (lambda: x @ x)
    ours, theirs = [], []
    for _ in range(3):
        ours.append(benchmark(work, flush_l2=True, budget_s=0.1).gpu_ms.median)
        theirs.append(do_bench(work, return_mode="median"))
    print(f"{kernel}: ours {statistics.median(ours):.4f}, do_bench {statistics.median(theirs):.4f}")
    assert statistics.median(ours) == pytest.approx(statistics.median(theirs), rel=0.03)


def test_the_trace_puts_gpu_work_after_its_launch(torch, busy, timer, tmp_path):
    for _ in range(2):
        with timer("kernel"):
            busy(30)
    timer.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    *_, second_launch, first, second = sorted(
        (e for e in events if e["ph"] == "X"), key=lambda e: (e["tid"], e["ts"])
    )
    assert second["ts"] == pytest.approx(first["ts"] + first["dur"], abs=200)
    assert second["ts"] > second_launch["ts"] + second_launch["dur"]


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("option", ["backend:cudaMallocAsync", "expandable_segments:True"])
def test_other_allocators_give_true_figures_or_none(option, exact):
    out, err = run_program(
        f"""
        import json, torch
        from gpumond.client import timer
        timer.configure(exact_peaks={exact})
        base, results = torch.ones(1, device="cuda"), []
        for mib, keep in [(4096, False), (1024, False), (512, True)]:
            with timer("x") as region:
                held = torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
                if not keep:
                    del held
            results.append([region.result().cuda_delta_mib, region.result().cuda_peak_mib])
        timer.close()
        print(json.dumps([results, timer.metrics()]))
        """,
        PYTORCH_CUDA_ALLOC_CONF=option,
    )
    results, metrics = json.loads(out)
    assert "Cannot" not in err
    assert results == [[0, 4096], [0, 1024 if exact else None], [512, 512 if exact else None]]
    assert metrics["cuda/allocated_mib"] == pytest.approx(512, abs=1)
    assert ("cuda/retries" in metrics) == ("backend" not in option)


def test_a_module_that_keeps_a_region_can_be_copied_and_saved(torch, timer):
    model = torch.nn.Linear(2, 2).cuda()
    model.region = timer("block", stream=torch.cuda.Stream())
    with model.region:
        pass
    torch.save(model, "model.pt")
    for other in (copy.deepcopy(model), torch.load("model.pt", weights_only=False)):
        with other.region:
            pass
        assert other.region.result().gpu_ms >= 0
