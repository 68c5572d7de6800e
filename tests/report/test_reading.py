import gc
import os
import random
import sys
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpumond.logs import layout
from gpumond.logs.entries import Entry, Header, Record, Run
from gpumond.logs.records import job_records
from gpumond.logs.writer import Rotation, RunWriter
from gpumond.model.errors import GpumondError
from gpumond.model.points import Ending, Launch, Point
from gpumond.model.samples import Process
from gpumond.report.analyse.downsample import Curve
from gpumond.report.build import Request, build_report
from gpumond.report.period import Period
from gpumond.report.views import progress
from gpumond.report.views.sections import report_document
from tests.report.simulation import EPOCH, log_gpu, running, watch

FORMAT_1 = Path(__file__).parents[1] / "released/format_1"


def busy(number):
    return {"utilization": 90, "processes": [Process(number // 3, 100, 90)]}


def test_logs_of_format_1_give_a_report(report):
    found = report(FORMAT_1)
    assert (found.job.name, found.job.steps.count) == ("job", 10)
    assert [
        note.endswith("cut short or damaged. The rest was read.") for note in found.skipped
    ] == [True]
    assert len(report(FORMAT_1, by="user").gpus) == 2


@pytest.mark.parametrize("name", ["", "missing", "file"])
def test_no_logs_get_a_clear_message(tmp_path, report, name):
    (tmp_path / "file").touch()
    with pytest.raises(GpumondError, match=r"no gpumond logs|does not exist|not a directory"):
        report(tmp_path / name)


def test_foreign_damaged_and_newer_files_are_skipped_with_a_note(logdir, report):
    log_gpu(logdir, 100, busy)
    (ours,) = layout.event_files(logdir / "gpu_0")
    content = ours.read_bytes()
    ours.write_bytes(content[:9000] + bytes(50) + content[9050:-5])
    (logdir / "events.out.tfevents.1.other").write_bytes(b"theirs")
    (logdir / ours.name).write_bytes(b"")
    os.mkfifo(logdir / ours.name.replace("node", "pipe"))
    writer = RunWriter(logdir)
    writer.write(Run(Path("gpu_1"), Header("gpu", "node", 1, format=2)), Entry(0, EPOCH, {"x": 1}))
    malformed = Entry(0, EPOCH, notes=[Record("sample", {"span_s": 1, "processes": [7]})])
    writer.write(Run(Path("gpu_2"), Header("gpu", "node", 2)), malformed)
    writer.close()
    found = report()
    assert 96 <= found.gpus[0].watched_s <= 98
    reasons = sorted(note.rpartition(": ")[2] for note in found.skipped)
    assert reasons == [
        "a record at step 0 is malformed.",
        "damaged. The rest was read.",
        "it is in a newer log format. Upgrade gpumond.",
        "it is not a plain file.",
        "its header is damaged or missing.",
    ]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("whole")
    with running(logdir) as rank:
        for _ in rank.timer.steps(rank.loader(100, 80)):
            rank.cnn_step()
    watch(logdir, rank)
    return {path.relative_to(logdir): path.read_bytes() for path in logdir.rglob("*tfevents*")}


@settings(max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.floats(0, 1), st.floats(0, 1), st.booleans())
def test_logs_cut_anywhere_give_a_report_or_a_clear_error(whole, logdir, first, second, hole):
    for (name, content), share in zip(whole.items(), (first, second), strict=True):
        cut = int(len(content) * share)
        (logdir / name).parent.mkdir(parents=True, exist_ok=True)
        (logdir / name).write_bytes(content[:cut] + (content[cut + 2000 :] if hole else b""))
    try:
        found, _ = build_report(Request([logdir]))
    except GpumondError as error:
        assert "no gpumond logs" in str(error)  # noqa: PT017
    else:
        assert report_document(found).verdict
        assert "NaN" not in found.to_json()
        assert "Infinity" not in found.to_json()


def test_since_opens_no_older_file(logdir, report, monkeypatch):
    log_gpu(logdir, 1000, busy, rotation=Rotation(max_age_s=100))
    opened, real_open = set(), Path.open
    monkeypatch.setattr(Path, "open", lambda path, *a: opened.add(path) or real_open(path, *a))
    assert report(period=Period(since=EPOCH + 850)).gpus[0].watched_s == 150
    assert opened == set(layout.event_files(logdir / "gpu_0")[-2:])


def test_what_is_kept_does_not_grow_with_the_length_of_the_log(tmp_path):
    def kept_bytes(steps):
        logdir = tmp_path / str(steps)
        with running(logdir) as rank:
            for _ in rank.timer.steps(range(steps)):
                rank.work(2100, 2000)
        watch(logdir, rank, busy)
        cases = [build_report(Request([logdir], by=by))[1] for by in (None, "user")]
        return size_of(cases)

    assert 50_000 < kept_bytes(1500) < 1.1 * kept_bytes(500)


def size_of(root):
    sizes, waiting = {}, [root]
    while waiting:
        if id(each := waiting.pop()) not in sizes and not callable(each):
            sizes[id(each)] = sys.getsizeof(each)
            waiting += gc.get_referents(each)
    return sum(sizes.values())


def test_a_trace_stays_small_and_keeps_every_spike():
    trace, chance = Curve(), random.Random(0)
    spikes = {number: 100.0 + number for number in range(1234, 100_000, 5000)}
    for number in range(100_000):
        if not 50_000 < number < 51_000:
            trace.add(EPOCH + 5 * number, spikes.get(number, chance.random()), span_s=5)
    dots = list(trace.dots())
    assert len(dots) <= 2001
    assert {(t - EPOCH) / 5: value for t, value in dots if (value or 0) > 1} == spikes
    assert [value for _, value in dots].count(None) == 1


@pytest.mark.parametrize(("count", "start"), [(4000, "Reading logs: 0 of 2 MB"), (100, "")])
def test_a_long_read_shows_progress_unless_the_log_is_small(
    logdir, monkeypatch, capsys, count, start
):
    log_gpu(logdir, count, busy)
    monkeypatch.setattr(progress, "_QUIET_S", 0)
    with progress.ReadProgress() as shown:
        build_report(Request([logdir]), shown)
    assert capsys.readouterr().err.partition("\n")[0] == start


def test_a_page_decodes_each_point_once(logdir, monkeypatch):
    with running(logdir) as rank:
        for _ in rank.timer.steps(rank.loader(100)):
            rank.cnn_step()
    points, decode = [], job_records.decode

    def noting(entry):
        for value in decode(entry):
            if isinstance(value, Point):
                points.append((value.began, value.ended))
            yield value

    monkeypatch.setattr(job_records, "decode", noting)
    build_report(Request([logdir]), for_charts=True)
    assert len(points) == len(set(points)) > 3


def test_a_malformed_point_is_skipped_with_a_note(logdir, report):
    writer, run = RunWriter(logdir), Run(Path("jobs/job/rank0-cpu"), Header("job", "node"))
    launch = job_records.encode(Launch("job", 0, EPOCH, "train"), EPOCH)
    malformed = [{}, {"span": [0, 0], "regions": [[[1]]]}, {"span": [0, "x"]}]
    for step, data in enumerate([{"span": [0, 0]}, *malformed, {"span": [0, 0], "rss": 700}]):
        writer.write(run, Entry(step, EPOCH + step, {}, [Record("point", data)], [launch]))
    writer.close()
    found = report()
    assert found.job.ranks[0].rss_mib == 700
    assert [note.rpartition(": ")[2] for note in found.skipped] == [
        "a record at step 1 is malformed."
    ]


@pytest.mark.parametrize(("goes_on", "state"), [(False, "finished"), (True, "cut off")])
def test_a_process_that_ended_its_run_and_idles_on_its_gpu_does_not_hang(
    logdir, report, goes_on, state
):
    """As a notebook does. An ending counts only until the next point."""
    header = Header("job", "node", 0, "GPU-a", pid=7)
    writer, run = RunWriter(logdir), Run(Path("jobs/job/rank0-gpu_0"), header)
    launch = job_records.encode(Launch("job", 1, EPOCH, "train"), EPOCH)
    point = Point(EPOCH, EPOCH, {})
    for step, value in enumerate([point, Ending(), *[point] * goes_on]):
        writer.write(run, Entry(step, EPOCH + 5, {}, [job_records.encode(value, EPOCH)], [launch]))
    writer.close()
    log_gpu(logdir, 600, lambda _: {"processes": [Process(7, 9000, 0)]}, uuid="GPU-a")
    found = report()
    assert (found.job.state, found.job.wall.total_s) == (state, 600 if goes_on else 5)
    assert found.verdict.startswith("The run stayed on its GPU") == goes_on


def test_a_linked_directory_that_is_passed_over_is_named(tmp_path, logdir, report):
    log_gpu(tmp_path / "elsewhere", 5, busy, gpu=1)
    logdir.mkdir()
    (logdir / "node2").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(GpumondError, match="node2: it is a link"):
        report()
    log_gpu(logdir, 5, busy)
    (logdir / "latest").symlink_to("gpu_0")
    (logdir / "loop").symlink_to("loop")
    assert [note.partition(", and")[0] for note in report().skipped] == [
        f"{logdir / 'node2'}: it is a link"
    ]
    both = report(logdir, logdir / "node2")
    assert (len(both.gpus), both.skipped) == (2, [])


@pytest.mark.parametrize(("count", "mib"), [(1, 60), (20, 3)])
def test_records_that_inflate_are_skipped_before_they_cost_memory(logdir, report, count, mib):
    writer, run = RunWriter(logdir), Run(Path("gpu_0"), Header("gpu", "node", 0))
    sample, huge = Record("sample", {"span_s": 1}), Record("x", {"x": "x" * (mib << 20)})
    for step, notes in enumerate([[sample], [sample, *[huge] * count], [sample]]):
        writer.write(run, Entry(step, EPOCH + step, {"utilization": 1}, notes))
    writer.close()
    tracemalloc.start()
    try:
        found = report()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 30 << 20
    assert found.gpus[0].watched_s == 2
    (note,) = found.skipped
    assert note.endswith("its records inflate past the limit of 8 MiB. The rest was read.")
