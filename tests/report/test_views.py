"""The short form, the picture of the time, the marks on the charts, and diagnose()."""

import io
import json
import linecache
import time
from dataclasses import replace
from datetime import datetime

import pytest

import gpumond as package
from gpumond.report.build import Request, build_report
from gpumond.report.views import charts, page, terminal
from gpumond.report.views.sections import report_document
from tests.report.simulation import EPOCH, log_gpu, running, watch
from tests.report.test_commands import gpumond, nasty, train  # noqa: F401
from tests.report.test_hangs import IN_CODE, job, stands  # noqa: F401


def shares(report):
    bars = report_document(report).bars
    return {bar.title: {part.name: part.share for part in bar.segments} for bar in bars}


def figure(logdir):
    return charts.figure(*build_report(Request([logdir]), for_charts=True))


def traces(logdir):
    data = figure(logdir)["data"]
    return {trace["name"]: trace for trace in reversed(data) if "name" in trace}


def seconds(trace):
    return [datetime.fromisoformat(x).timestamp() - EPOCH for x in trace["x"] if x]


def test_a_healthy_run_fits_one_screen_with_what_run_prints_after_it(logdir, report, monkeypatch):
    watch(logdir, train(logdir, job="20260301-143000-train-12345"))
    monkeypatch.setenv("COLUMNS", "80")
    screen = io.StringIO()
    screen.isatty = lambda: True
    terminal.show(report_document(report()), screen)
    lines = package.diagnose().verdict, *screen.getvalue().splitlines()
    assert lines[0].startswith("Healthy")
    assert len(lines[1:]) <= 24 - 4
    assert "forward 34%, backward 64%" in screen.getvalue()
    assert "p95" not in screen.getvalue()
    assert "p95" in gpumond("report", "--full")


def test_the_picture_shows_the_idle_gpu_by_line(logdir, report):
    with running(logdir) as rank:
        for _ in rank.timer.steps(range(150)):
            rank.sampled_step()
            with rank.at(20, call="item"):
                rank.item()
            with rank.at(30):
                rank.wait(55)
    watch(logdir, rank)
    found = shares(report())
    assert found["Its GPU"]["idle at train.py:30"] == pytest.approx(0.5, abs=0.05)
    assert [sum(bar.values()) for bar in found.values()] == pytest.approx([1] * 3, abs=0.02)


def test_a_hang_is_in_the_picture_and_on_the_charts(job, report, logdir):  # noqa: F811
    job(1, stands(IN_CODE))
    assert shares(report())["The run"]["hung"] == pytest.approx(360 / 380, abs=0.01)
    assert seconds(traces(logdir)["1 hang"]) == pytest.approx([20, 380], abs=0.01)


def test_the_step_of_a_late_rank_stands_beside_the_leads(logdir, report):
    for number in range(3):
        with running(logdir, rank=number) as rank:
            for _ in rank.timer.steps(rank.loader(60, 60 if number == 2 else 0.05)):
                rank.cnn_step(backward_ms=60 * (number != 2))
                rank.item()
    found = shares(report())
    assert "data" not in found["Rank 0's step"]
    assert found["Rank 2's step"]["data"] == pytest.approx(0.52, abs=0.03)
    means = [name for name in traces(logdir) if name.startswith("mean")]
    assert means == ["mean, rank 2", "mean, rank 0", "mean, rank 1"]  # from the top down


def test_checkpoints_do_not_press_a_fourfold_jump_flat(logdir):
    with running(logdir) as rank:
        for number in rank.timer.steps(range(300)):
            rank.work(5, 54 if number < 200 else 216)
            rank.wait(2500 * (number % 40 == 30))
    assert 216 < figure(logdir)["layout"]["yaxis"]["range"][1] < 2 * 216
    drawn = traces(logdir)
    assert min(filter(None, drawn["longest"]["y"])) > 50  # the host's first step took 5 ms


def test_of_many_regions_the_dearest_are_drawn_in_the_colours_of_the_bar(logdir, report):
    with running(logdir) as rank:
        for _ in rank.timer.steps(range(30)):
            for number in range(10):
                with rank.timer(f"block{number}"):
                    rank.work(0.5, 2 + 2 * number)
    drawn = traces(logdir)
    *dearest, _ = report_document(report()).bars[1].segments
    assert [name for name in drawn if "block" in name] == [part.name for part in dearest]
    assert dearest[-1].name == "block9"
    assert f".work{dearest[-1].shade} {{ background: {drawn['block9']['line']['color']}" in (
        page.asset("report.css")
    )
    assert drawn["the rest"]["y"][-1] == pytest.approx(2 + 4 + 6 + 8 + 10, rel=0.1)


def test_of_many_gpus_the_odd_one_is_drawn(logdir):
    for gpu in range(18):
        log_gpu(logdir, 3, lambda _, gpu=gpu: {"utilization": 60 if gpu == 17 else 99}, gpu=gpu)
    assert traces(logdir)["GPU 17"]["y"] == [60] * 3


def test_the_charts_name_their_time_zone(logdir, monkeypatch):
    log_gpu(logdir, 3, lambda _: {})
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "IST-5:30")
        time.tzset()
        note = figure(logdir)["note"]
    time.tzset()
    assert note.startswith("Times are UTC+05:30.")


@pytest.mark.parametrize(("steps", "is_of_the_whole_job"), [(12, True), (200, False)])
def test_the_short_form_says_when_busy_includes_the_start_up(logdir, steps, is_of_the_whole_job):
    with running(logdir) as rank:
        for _ in rank.timer.steps(rank.loader(steps)):
            rank.cnn_step()
    watch(logdir, rank)
    assert ("% busy over the whole job" in gpumond("report")) is is_of_the_whole_job


def test_the_short_form_of_a_job_without_steps_fits_80_columns(logdir):
    with running(logdir) as rank, rank.timer("encode"):
        rank.work(5, 60)
    (row,) = [line for line in repr(package.diagnose()).splitlines() if "encode  " in line]
    assert len(row) < 80


def test_time_without_steps_is_a_gap_and_a_long_step_is_none(logdir):
    with running(logdir) as rank:
        for epoch in range(3):
            for number in rank.timer.steps(range(150)):
                rank.cnn_step(forward_ms=6000 * (epoch == 1 and number == 70))
            with rank.timer.phase("eval"):
                rank.wait(8000)
    drawn = traces(logdir)
    assert drawn["mean"]["y"].count(None) == drawn["forward"]["y"].count(None) == 2
    (outside,) = [seconds(trace) for name, trace in drawn.items() if "outside_steps" in name]
    lengths = [until - since for since, until in zip(outside[::2], outside[1::2], strict=True)]
    assert lengths == pytest.approx([8] * 3, abs=0.2)


def test_a_short_silence_of_the_daemon_is_a_gap(logdir):
    log_gpu(logdir, 40, lambda second: {"utilization": None if 20 <= second < 26 else 50})
    assert traces(logdir)["GPU 0"]["y"] == [50] * 20 + [None] + [50] * 14


def test_diagnose_has_the_attributes_of_the_json(logdir):
    train(logdir, job="slow", wait_ms=80)
    train(logdir, job="fine", began=EPOCH + 100)
    assert package.diagnose().findings == []
    found = package.diagnose(logdir, run="slow")
    printed = json.loads(gpumond("report", "--run=slow", "--json"))
    assert json.loads(found.to_json()) == printed
    assert all(hasattr(found.findings[0], key) for key in printed["findings"][0])
    assert package.diagnose("runs", until=datetime.fromtimestamp(EPOCH + 50)).job.name == "slow"
    assert package.diagnose("runs", until=EPOCH + 50).job.name == "slow"
    assert repr(found).startswith(found.verdict)
    assert len(repr(found).splitlines()) <= 24


@pytest.mark.parametrize(
    ("logdirs", "options", "message"),
    [
        (["nowhere"], {}, "does not exist"),
        ([["a", "b"]], {}, "not a list"),
        ([], {"run": 3}, "job's name"),
        ([], {"since": "soon"}, "not a time or a step"),
    ],
)
def test_diagnose_says_what_is_wrong_with_its_arguments(logdirs, options, message):
    with pytest.raises(package.GpumondError, match=message):
        package.diagnose(*logdirs, **options)


def test_in_a_notebook_it_has_tables_and_names_stay_text(nasty):  # noqa: F811
    html = package.diagnose()._repr_html_()
    assert "<table>" in html
    assert "&lt;img src=x" in html
    assert "<img" not in html
    assert "<script" not in html


@pytest.mark.parametrize("cell", ["/tmp/ipykernel_77/2488336493.py", "<ipython-input-3-8c1f>"])
def test_a_line_of_a_notebooks_cell_is_quoted(logdir, monkeypatch, cell):
    with running(logdir) as rank:
        for _ in rank.timer.steps(range(40)):
            rank.sampled_step()
            with rank.at(2, file=cell):
                rank.wait(150)
    assert package.diagnose().findings[0].source is None
    monkeypatch.setitem(linecache.cache, cell, (0, None, ["def f():\n", "    plot()\n"], cell))
    assert package.diagnose().findings[0].source == "plot()"


def test_the_page_sets_a_command_as_code(logdir, report):
    train(logdir)
    assert "<code>gpumond run --capture</code>" in page.render(report_document(report()), None)


def test_the_page_quotes_a_findings_line_as_text(job, report):  # noqa: F811
    job(1, stands(IN_CODE))
    found = report()
    quoted = replace(found, findings=[replace(found.findings[0], source="if a <b> c:")])
    html = page.render(report_document(quoted), None)
    assert "data.py:88, in load_shard</cite>\n<code>if a &lt;b&gt; c:</code>" in html


@pytest.fixture
def slowed(logdir):
    with running(logdir) as rank:
        for number in rank.timer.steps(range(1200)):
            rank.work(5, 54 if number < 1000 else 108)


@pytest.mark.parametrize("since", ["1000", "1,000", "step 1000", " Step=1_000 ", 1000])
def test_since_takes_a_step(slowed, since):
    found = package.diagnose(since=since)
    steps = found.job.steps
    assert 1000 <= steps.first < 1040
    assert (steps.last, steps.mean_ms) == (1199, pytest.approx(108, rel=0.02))
    assert f"steps {steps.first:,} to 1,199" in " ".join(repr(found).split())


def test_steps_and_times_can_be_mixed_and_cut_the_export_too(slowed):
    found = package.diagnose(since=EPOCH + 20, until=999)
    assert 250 < found.job.steps.first < 350
    assert 960 < found.job.steps.last <= 999
    assert f"running at step {found.job.steps.last}:" in " ".join(repr(found).split())
    assert not [
        note for note in package.diagnose(since=100, until=300).not_measured if "add up" in note
    ]
    rows = gpumond("export", "--csv=-", "--since=100", "--until=200").splitlines()[1:]
    steps = {int(row.split(",")[1]) for row in rows}
    assert 100 <= min(steps) < max(steps) <= 200


def test_steps_that_cannot_be_had_get_one_line(slowed, tmp_path):
    assert "has steps 0 to 1,199" in gpumond("report", "--since=2026", status=1)
    assert "Widen" in gpumond("report", "--since=501", "--until=502", status=1)
    assert "Swap" in gpumond("report", "--since=9", "--until=3", status=2)
    log_gpu(tmp_path / "idle", 5, lambda _: {})
    assert "no job to have steps" in gpumond("report", "idle", "--since=5", status=1)
