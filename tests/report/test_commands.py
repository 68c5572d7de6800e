"""report, export and compare, as users call them."""

import csv
import json
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from gpumond.cli import main
from gpumond.logs import commands
from gpumond.model.points import Ending
from gpumond.model.samples import Owner, Process
from tests.report.simulation import EPOCH, own_process, running, watch
from tests.support.daemons import run, run_python

NASTY = "=[bold]</script><img src=x onerror=alert(1)>\x1b[2J"


def gpumond(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def train(logdir, *, steps=150, gpu_ms=54, wait_ms=0.05, samples=256, jitter=0.0, seed=0, **place):
    with running(logdir, **place) as rank:
        rank.random.seed(seed)
        pace = 1.0
        for number in rank.timer.steps(rank.loader(steps, wait_ms)):
            pace = pace if number % 25 else rank.random.gauss(1, jitter)
            if samples:
                rank.cnn_step(gpu_ms * pace, samples=samples)
            else:
                rank.work(10, gpu_ms * pace)
    return rank


def test_the_full_form_has_the_verdict_first_and_the_gaps_last(logdir):
    watch(logdir, train(logdir, wait_ms=80), lambda _: {"utilization/sm": None})
    lines = gpumond("report", "--full").splitlines()
    assert lines[0].startswith("The GPU waits for data. Cost: 5")
    titles = [line for line in lines[2:] if line and not line.startswith(" ")]
    assert titles == [
        "1. The GPU waits for data [input_bound]",
        "Wall time",
        "The training step",
        "Throughput and energy",
        "GPUs",
        "Not measured",
    ]
    first = lines.index(titles[0]) + 1
    assert [line.split()[0] for line in lines[first : first + 3]] == ["Evidence", "Cost", "Try"]
    assert any(line.startswith("    (untimed)") for line in lines)
    assert lines[-1].startswith("  - SM activity")


def test_json_is_versioned_and_a_healthy_run_has_no_findings(logdir):
    watch(logdir, train(logdir))
    report = json.loads(gpumond("report", logdir, "--json"))
    assert (report["version"], report["findings"]) == (1, [])
    train(logdir, wait_ms=80, began=EPOCH + 100)
    (finding,) = json.loads(gpumond("report", logdir, "--json"))["findings"]
    names = "kind title evidence cost advice region rank gpu location cause figures source"
    assert (list(finding), finding["kind"]) == (names.split(), "input_bound")


def test_host_stands_for_every_host(tmp_path):
    for number, host in enumerate("ab"):
        train(tmp_path / "logs [1]" / host, rank=number, host=host)
    report = json.loads(gpumond("report", "logs [1]/{host}", "--json"))
    assert [rank["host"] for rank in report["job"]["ranks"]] == ["a", "b"]


def test_it_needs_neither_torch_nor_the_daemon(logdir):
    watch(logdir, train(logdir))
    done = run_python(
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['torch', 'pynvml', 'gpumond.daemon', 'fcntl']))\n"
        "from gpumond.cli import main; main(['report', '--html', 'page.html'])"
    )
    assert done.stdout.startswith("Healthy"), done.stderr


@pytest.fixture
def nasty(logdir):
    with running(logdir, job=NASTY) as rank:
        for _ in rank.timer.steps(rank.loader(60)):
            with rank.timer(NASTY):
                rank.work(10, 54)
    other = Process(7, 500, 50, owner=Owner(NASTY, NASTY), slot=1)
    values = {"processes": [own_process(rank), other], "process_memory_mib/slot_1": 500}
    watch(logdir, rank, lambda _: values)


@pytest.mark.parametrize("flags", [(), ("--full",), ("--by=user",), ("--by=job",)])
def test_names_stay_text_on_the_terminal(nasty, flags):
    done = run_python(
        f"import sys; sys.stdout.isatty = lambda: True\n"
        f"from gpumond.cli import main; main(['report', *{flags}])",
        env={"COLUMNS": "2000"},
    )
    assert "=[bold]</script><img src=x onerror=alert(1)>\\x1b[2J" in done.stdout
    assert "\x1b[2J" not in done.stdout


def test_export_gives_a_row_for_each_value_and_no_formula(nasty, tmp_path):
    assert gpumond("export", "--csv", "out/all.csv").startswith("Wrote ")
    with open(tmp_path / "out/all.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    watts = [row for row in rows if row["tag"] == "power/watts"]
    assert [(row["step"], row["directory"], row["gpu"]) for row in watts[:2]] == [
        ("0", "gpu_0", "0"),
        ("1", "gpu_0", "0"),
    ]
    assert (watts[0]["time"], watts[0]["value"]) == ("2025-06-15T15:06:41.000Z", "100")
    step = [row for row in rows if row["tag"] == "gpu_ms/step"][-1]
    assert (step["rank"], step["step"]) == ("0", "59")
    assert float(step["value"]) == pytest.approx(54, rel=0.02)
    slot = next(row for row in rows if row["tag"] == "process_memory_mib/slot_1")
    assert slot["pid"] == "7"
    assert slot["program"] == step["job"] == "'" + NASTY.replace("\x1b", "\\x1b")
    assert len(gpumond("export", "--csv", "-").splitlines()) == len(rows) + 1


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("report", "."), 1, "no gpumond logs"),
        (("report", "nowhere"), 1, "does not exist"),
        (("report", ""), 2, "not a path"),
        (("report", "--since", "soon"), 2, "not a time"),
        (("export", ".", "--csv", "kept.csv"), 1, "no gpumond logs"),
        (("compare", "kept.csv", "kept.csv"), 1, "is not a report"),
        (("compare", ".", ".", "--fail-above", "nan"), 2, "not a percentage"),
    ],
)
def test_bad_input_gets_one_line_and_spoils_no_file(tmp_path, arguments, status, message):
    (tmp_path / "kept.csv").write_text("kept")
    (line,) = gpumond(*arguments, status=status).splitlines()
    assert message in line
    assert (tmp_path / "kept.csv").read_text() == "kept"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("arguments", [("export", "--csv"), ("report", "--html")])
@pytest.mark.parametrize("target", ["runs", "/dev/full"])
def test_a_file_that_cannot_be_written_is_named(logdir, arguments, target):
    train(logdir)
    assert f"Cannot write {target}: " in gpumond(*arguments, target, status=1)


def compared(tmp_path, a, b, *flags, status=0):
    train(tmp_path / "a", **a)
    train(tmp_path / "b", **{"seed": 1, **b})
    return gpumond("compare", tmp_path / "a", tmp_path / "b", *flags, status=status)


@pytest.mark.parametrize("samples", [256, None])
def test_a_slowdown_fails_the_comparison(tmp_path, samples):
    a, b = {"samples": samples}, {"samples": samples, "gpu_ms": 54 * 1.1}
    output = compared(tmp_path, a, b, "--fail-above", "5%", status=1)
    assert output.startswith(("B takes 9.", "B takes 10."))
    gpumond("compare", "a", "b", "--fail-above=15")
    gpumond("compare", "b", "a", "--fail-above=0")


def test_a_larger_batch_is_judged_by_its_throughput(tmp_path):
    output = compared(tmp_path, {}, {"gpu_ms": 90, "samples": 512}, "--fail-above=5", "--json")
    result = json.loads(output)
    assert (result["measure"], result["failed"]) == ("samples", False)
    assert result["slowdown_percent"] == pytest.approx(100 * (90 / 108 - 1), abs=1)


def test_noise_does_not_fail_it(tmp_path):
    """The pace drifts by 10%, so that a plain threshold of 2% would fail many of these pairs."""
    for seed in range(6):
        train(tmp_path / str(seed), steps=300, jitter=0.1, seed=seed)
        (tmp_path / f"{seed}.json").write_text(gpumond("report", seed, "--json"))
    outputs = [
        gpumond("compare", f"{a}.json", f"{b}.json", "--fail-above=2")
        for a in range(6)
        for b in range(6)
    ]
    assert sum("in doubt" in output for output in outputs) >= 5


def test_a_pause_in_both_runs_does_not_hide_a_slowdown(tmp_path):
    def pause(number):
        return 5000 if number == 100 else 0.05

    a, b = {"wait_ms": pause, "steps": 300}, {"wait_ms": pause, "steps": 300, "gpu_ms": 81}
    assert "its usual step 5" in compared(tmp_path, a, b, "--fail-above=5", status=1)


def test_a_run_that_was_cut_off_does_not_pass(tmp_path):
    train(tmp_path / "a")
    with running(tmp_path / "b") as rank:
        for _ in rank.timer.steps(rank.loader(50)):
            rank.cnn_step()
        rank.fall_silent()
    assert "B did not finish" in gpumond("compare", "a", "b", "--fail-above=5", status=1)
    assert "(cut off)" in gpumond("compare", "a", "b")


@pytest.mark.parametrize("redirection", [">/dev/full", ">&-"])
@pytest.mark.parametrize("command", ["report", "export --csv -", "compare runs runs"])
def test_an_output_that_fails_gets_one_line(logdir, command, redirection):
    train(logdir)
    done = run("-c", f'"$0" -m gpumond {command} {redirection}', sys.executable, command=["sh"])
    assert done.returncode in (1, 120)  # Python's own, where it cannot flush at exit
    assert "standard output" in done.stderr.splitlines()[0]
    assert "Traceback" not in done.stderr


def test_a_job_is_never_compared_with_itself_unannounced(logdir, tmp_path):
    train(logdir)
    (tmp_path / "baseline.json").write_text(gpumond("report", "--json"))
    gate = "compare", "baseline.json", "runs", "--fail-above=5"
    assert gpumond(*gate).splitlines()[0].endswith("A and B are the same job.")
    assert json.loads(gpumond(*gate, "--json"))["same_job"] is True
    train(logdir, began=EPOCH + 100)
    assert "same job" not in gpumond(*gate)
    assert json.loads(gpumond(*gate, "--json"))["same_job"] is False


@pytest.mark.parametrize(
    ("began_s", "is_latest"), [(-50, False), (1, False), (6, True), (99, True)]
)
def test_a_command_without_a_job_is_the_latest_if_it_came_after_the_jobs_first_entry(
    logdir, report, monkeypatch, began_s, is_latest
):
    """Before that, it may be the same launch on a host whose ranks time nothing."""
    train(logdir / "jobs/first")
    for ending, seconds in (None, began_s), (Ending("status 1"), 200):
        monkeypatch.setattr(commands, "time", SimpleNamespace(time=lambda: EPOCH + seconds))  # noqa: B023
        commands.log_command(logdir / "jobs/second", ending, print)
    found = report()
    assert (found.job is None, found.command is not None) == (is_latest, is_latest)
    train(logdir / "jobs/third", began=EPOCH + 300)
    assert (report().job.state, report().command) == ("finished", None)


def test_a_child_that_only_helps_is_not_the_latest_run(logdir, report):
    train(logdir)
    with running(logdir, began=EPOCH + 4, pid=7) as child, child.timer("upload"):
        child.wait(100)
    assert report().job.ranks[0].pid == 1000

    failing = running(logdir, began=EPOCH + 5, pid=8)
    with failing as child, pytest.raises(KeyError), child.timer, child.timer("load"):
        raise KeyError
    assert (report().job.ranks[0].pid, report().job.state) == (8, "failed")


def test_a_later_job_without_steps_is_the_latest_run(logdir, report):
    train(logdir)
    with running(logdir, began=EPOCH + 100, pid=7) as later, later.timer("load"):
        later.wait(100)
    assert report().job.ranks[0].pid == 7


def test_a_command_that_fails_after_its_child_has_trained_does_not_pass(tmp_path, monkeypatch):
    train(tmp_path / "a")
    with running(tmp_path / "b/jobs/sweep", pid=7) as parent, parent.timer("sweep"):
        parent.wait(60e3)
    train(tmp_path / "b/jobs/sweep", began=EPOCH + 5)
    monkeypatch.setattr(commands, "time", SimpleNamespace(time=lambda: EPOCH + 70))
    commands.log_command(tmp_path / "b/jobs/sweep", Ending("status 2"), print)
    gpumond("compare", tmp_path / "a", tmp_path / "b", "--fail-above", "5", status=1)
    job = json.loads(gpumond("report", tmp_path / "b", "--json"))["job"]
    assert (job["state"], job["ranks"][0]["steps"]) == ("failed", 150)
