import csv
import io
import json
import os
import posixpath
import re
import sys

import pytest
from rich.cells import cell_len

from gpumond.client import benchmark, print_benchmarks
from gpumond.client.aggregate.aggregator import HISTORY_LENGTH
from gpumond.client.output.files import save_trace
from gpumond.client.profile.benchmark import spread_of
from gpumond.model.errors import SettingError
from tests.client.support import calls, counts, repeat, run_program, runs
from tests.support.waiting import wait_until


@pytest.fixture
def trained(cuda, timer):
    cuda.launch(300)
    for _ in timer.steps(range(3)):
        with timer("forward"), timer("注意"):
            cuda.launch(20)
        repeat(timer, "=1+1")
        timer.count(samples=4)
    return timer


def report(timer, unit):
    text = io.StringIO()
    timer.print_report(unit=unit, file=text)
    return text.getvalue().splitlines()


def test_history_is_bounded_and_numbers_occurrences(no_cuda, timer):
    repeat(timer, "x", HISTORY_LENGTH + 5)
    numbers = [each.occurrence for each in timer.history()]
    assert numbers == list(range(5, HISTORY_LENGTH + 5))


@pytest.mark.parametrize(
    ("times", "note"), [(1, "x: of 1 call, 1 raised."), (1000, "x: of 1,000 calls, 1,000 raised.")]
)
def test_the_report_counts_the_calls_that_raised(no_cuda, timer, times, note):
    for _ in range(times):
        with pytest.raises(KeyError), timer("x"):
            raise KeyError
    assert note in report(timer, "ms")


def test_the_summary_agrees_with_the_history(trained):
    times = [each.gpu_ms for each in trained.history() if each.path == "forward"]
    forward = trained.summary()["forward"].gpu_ms
    assert (forward.measured, forward.max) == (3, max(times))
    assert forward.total == pytest.approx(sum(times))
    assert forward.p50 == pytest.approx(sorted(times)[1], rel=0.02)
    assert trained.summary().total_gpu_ms == trained.summary()["step"].gpu_ms.total


def test_the_report_is_an_aligned_tree(trained):
    table = report(trained, "ms")[:6]
    names = [line[: line.index(" 3 ")].rstrip() for line in table[1:]]
    assert names == ["step", "  data", "  forward", "    注意", "  =1+1"]
    assert len({cell_len(line) for line in table}) == 1


@pytest.mark.parametrize(("unit", "per_ms"), [("s", 1e-3), ("ms", 1), ("us", 1e3), ("ns", 1e6)])
def test_a_fixed_unit_scales_the_figures(trained, unit, per_ms):
    total = float(report(trained, unit)[1].split()[2])
    assert total == pytest.approx(
        trained.summary()["step"].gpu_ms.total * per_ms, abs=1e-3, rel=1e-6
    )


def test_units_can_be_chosen_for_the_table_or_for_each_row(trained):
    assert any(line.startswith("Times in ms") for line in report(trained, "auto"))
    units = {line.split()[0]: line.split()[2] for line in report(trained, "row")[1:6]}
    assert units["forward"] == "ms"


def test_the_report_survives_a_narrow_encoding_and_an_open_parent(no_cuda, timer):
    assert report(timer, "auto") == ["No region has been timed."]
    narrow = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    with timer("open"):
        repeat(timer, "é\x1b[2J")
        timer.print_report(file=narrow)
    narrow.seek(0)
    assert "open/\\xe9\\x1b[2J" in narrow.read()


def test_metrics_are_flat_numbers_under_the_tags(trained):
    wait_until(lambda: "per_second/samples" in trained.metrics())
    trained.close()
    metrics = trained.metrics()
    assert metrics["calls/forward"] == 1
    assert metrics["gpu_ms/forward"] >= 19.9
    assert all(isinstance(value, int | float) for value in metrics.values())


def test_metrics_for_mlflow_have_keys_that_it_accepts_and_that_stay_apart(no_cuda, timer):
    labels = ["a/b", "a_b", "a:b", "50%", "..", ".", "f(x)", "注意", "x" * 200, "x" * 199 + "y"]
    with timer("o" * 100):
        for label in labels:
            repeat(timer, label)
    repeat(timer, "plain")
    timer.close()
    tags, keys = timer.metrics(), timer.metrics(keys="mlflow")
    assert f"calls/{'o' * 100}/a%2Fb" in tags
    assert list(keys.values()) == list(tags.values())
    assert keys["host_ms/plain"] == tags["host_ms/plain"]
    for key in keys:
        assert re.fullmatch(r"[/\w.\- ]{1,250}", key)
        assert posixpath.normpath(key) == key
    with pytest.raises(SettingError, match="mlflow"):
        timer.metrics(keys="wandb")


def test_an_allocator_without_counters_gives_only_what_it_knows(cuda, timer):
    cuda.backend = "cudaMallocAsync"
    peaks = []
    for mib in (4096, 1):
        with timer("x") as region:
            cuda.allocate(mib)
            cuda.allocate(-mib)
        peaks.append(region.result().cuda_peak_mib)
    timer.close()
    assert peaks == [4096, None]
    assert timer.metrics()["cuda/allocated_mib"] == 0
    assert "cuda/retries" not in timer.metrics()


def test_reset_forgets_and_opens_a_new_directory(no_cuda, timer, logdir):
    repeat(timer, "warmup", 2)
    timer.reset()
    assert (counts(timer), timer.history(), timer.metrics()) == ({}, [], {})
    repeat(timer, "x")
    timer.close()
    found = {name: calls(run) for name, run in runs(logdir).items()}
    assert found == {"rank0-cpu": {"warmup": 2}, "rank0-cpu.2": {"x": 1}}


def test_data_frames(trained):
    pytest.importorskip("pandas")
    assert trained.to_dataframe().loc["forward", "count"] == 3
    assert list(trained.to_dataframe(history=True).query("path == 'step'")["step"]) == [0, 1, 2]


def test_without_pandas_the_error_says_so(timer, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        timer.to_dataframe()


def test_json_and_pt_hold_the_same(trained, tmp_path):
    torch = pytest.importorskip("torch")
    trained.save("out/r.json")
    trained.save("out/r.pt")
    saved = json.loads((tmp_path / "out/r.json").read_text())
    assert (saved["regions"]["forward"]["count"], len(saved["history"])) == (3, 15)
    assert torch.load("out/r.pt", weights_only=True) == saved


def test_csv_keeps_labels_as_text(trained):
    trained.save("r.CSV")
    with open("r.CSV", newline="", encoding="utf-8") as file:
        rows = {row["path"]: row for row in csv.DictReader(file)}
    assert set(rows) == {"step", "data", "forward", "forward/注意", "'=1+1"}
    assert float(rows["forward"]["gpu_ms_mean"]) >= 19.9


def test_a_failed_save_leaves_the_old_file(trained, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    (tmp_path / "out").mkdir()
    (tmp_path / "out/r.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        trained.save("out/r.json")
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["old"]


def test_the_trace_has_host_and_gpu_tracks_that_nest(trained, tmp_path):
    first, second = trained("first"), trained("second")
    for act in (first.__enter__, second.__enter__):
        act()
    for region in (first, second):
        region.__exit__(None, None, None)
    trained.save_trace("trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["ph"] == "M"}
    slices = [e for e in events if e["ph"] == "X"]
    assert set(tracks.values()) == {"Host: MainThread", "GPU 0: stream 0x0"}
    assert len(slices) == 2 * 17
    for a in slices:
        for b in (b for b in slices if b["tid"] == a["tid"]):
            assert not a["ts"] < b["ts"] < a["ts"] + a["dur"] - 0.01 < b["ts"] + b["dur"] - 0.02


@pytest.mark.parametrize("errors_ms", [(-0.05, 0.05, 0.0), None], ids=["blurred lag", "no lag"])
def test_the_trace_keeps_the_streams_order_and_nothing_before_zero(
    cuda, timer, tmp_path, errors_ms
):
    for _ in timer.steps(range(4)):
        with timer("forward"), timer("attention"):
            cuda.launch(20)
    regions = timer.session.history()
    for number, region in enumerate(regions):
        lag_ms = errors_ms and (region.gpu.lag_ms or 0.0) + errors_ms[number % 3] - 1
        region.start.gpu = region.gpu._replace(lag_ms=lag_ms)
    save_trace(tmp_path / "trace.json", regions)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    _, on_gpu = (e["tid"] for e in events if e["ph"] == "M")
    assert min(e["ts"] for e in events if e["ph"] == "X") == 0
    slices = [e for e in events if e["ph"] == "X" and e["tid"] == on_gpu]
    depths = [sum(a["ts"] < b["ts"] < a["ts"] + a["dur"] for a in slices) for b in slices]
    assert [e["name"] for e in slices] == 4 * ["step", "data", "forward", "forward/attention"]
    assert depths == 4 * [0, 1, 1, 2]
    drawn_ms = [e["dur"] / 1e3 for e in slices if e["name"] == "forward/attention"]
    assert drawn_ms == pytest.approx([region.gpu.ms for region in regions[1::4]], abs=1e-5)


def test_a_single_timed_call(no_cuda):
    made = []
    result = benchmark(lambda a, b: made.append(a) or b, (1,), {"b": 2}, warmup=0, repeats=1)
    assert (made, result.value, result.gpu_ms, result.host_ms.std) == ([1], 2, None, None)


def test_benchmark_times_the_gpu_and_fills_its_budget(cuda):
    result = benchmark(cuda.launch, (5,), budget_s=0.1)
    assert 1 <= result.repeats == len(result.gpu_ms.times) <= 20
    assert result.gpu_ms.min >= 4.999


def test_the_spread_resists_an_outlier():
    spread = spread_of([*range(1, 10), 1000])
    assert (spread.median, spread.trimmed_mean, spread.iqr, spread.max) == (5.5, 5.5, 4.5, 1000)


def test_the_table_has_the_callers_columns(no_cuda, capsys):
    print_benchmarks(
        benchmark(sorted, ([1] * n,), repeats=3, warmup=1, extra={"n": n}) for n in (10, 2000)
    )
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    assert rows == [["benchmark", "n", "repeats"], ["sorted", "10", "3"], ["sorted", "2000", "3"]]


@pytest.mark.parametrize(
    "bad",
    [
        {"repeats": 0},
        {"warmup": -1},
        {"budget_s": 0},
        {"args": 1},
        {"barrier": True},
        {"device": 9},
    ],
)
def test_bad_benchmark_arguments(no_cuda, bad):
    with pytest.raises(SettingError):
        benchmark(print, **bad)


@pytest.mark.timeout(900)
def test_memory_is_flat_over_ten_million_regions():
    """A fiftieth of them, unless TEN_MILLION is set. The growth allowed is the same."""
    count = 10_000_000 if os.environ.get("TEN_MILLION") else 200_000
    out, _ = run_program(
        f"""
        import gc, sys
        from gpumond.client import timer
        from gpumond.client.process.facts import read_rss
        from tests.standins.cuda import Cuda

        Cuda().install(setattr)
        for regions in (100_000, {count}):
            for _ in timer.steps(range(regions // 4)):
                with timer("outer"), timer("inner"):
                    pass
            timer.summary()
            timer.session.recorder.streams.first_device.free_events.clear()
            gc.collect()
            print(sys.getallocatedblocks(), read_rss().total)
    """,
        timeout_s=800,
    )
    (blocks, rss), (later_blocks, later_rss) = (map(int, row.split()) for row in out.splitlines())
    print(f"blocks {blocks} to {later_blocks}, RSS {rss >> 20} to {later_rss >> 20} MiB")
    assert later_blocks - blocks < 20_000
    assert later_rss - rss < 64 << 20
