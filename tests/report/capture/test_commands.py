"""report and compare on traces, as users call them."""

import json
from pathlib import Path

import pytest

from tests.report.capture.support import GEMM, RECORDED, SGEMM, MadeTrace
from tests.report.test_commands import NASTY, gpumond, train
from tests.support.daemons import run_python

ODD, MENDED = (RECORDED / f"gpt-{fault}-eager.json.gz" for fault in ("unaligned", "mended"))


def test_the_terminal_has_the_verdict_first_and_then_the_account():
    text = gpumond("report", ODD)
    assert text.startswith("A dimension of 50,257 misses the fast kernels at models.py:49")
    for words in ("matrix products", "aten::mm, backward", "TFLOP/s", "Idle gaps"):
        assert words in text
    assert "of the card's 989 TFLOP/s in half precision" in " ".join(text.split())


def test_the_json_needs_no_torch():
    program = "import sys; sys.modules['torch'] = None; from gpumond.cli import main; main({!r})"
    done = run_python(program.format(["report", str(ODD), "--json"]))
    report = json.loads(done.stdout)
    [capture] = report["captures"]
    assert capture.keys() >= {"rank", "span_ms", "idle_ms", "exposed_communication_ms"}
    times = [operator["self_ms"] for operator in capture["operators"]]
    assert times == sorted(times, reverse=True)
    location = {"file": "models.py", "line": 49, "function": "forward"}
    assert capture["operators"][0]["location"] == report["findings"][0]["location"] == location


def test_names_in_a_trace_stay_text():
    trace = MadeTrace(card=NASTY).frame(f"{NASTY}(3): {NASTY}", 0, 9).work(NASTY, SGEMM, 1, 900)
    text = gpumond("report", trace.write(), "--html", "page.html")
    page = Path("page.html").read_text()
    assert "\x1b" not in text + page
    assert "<img" not in page
    assert "Operators, by self time" in page


def test_each_trace_is_a_capture():
    paths = [MadeTrace(rank=n).work("aten::mm", SGEMM, 0, 900).write(f"{n}.json") for n in range(3)]
    report = json.loads(gpumond("report", *paths, "--json"))
    assert [capture["rank"] for capture in report["captures"]] == [0, 1, 2]
    assert len(report["findings"]) == 1
    assert "Captures" in gpumond("report", *paths)


@pytest.mark.parametrize(
    ("more", "message"), [(["--by", "gpu"], "not for a trace"), (["."], "either traces or")]
)
def test_what_is_for_logs_is_refused(more, message):
    assert message in gpumond("report", ODD, *more, status=2)


def test_compare_shows_which_operators_changed():
    Path("saved.json").write_text(gpumond("report", ODD, "--json"))
    compared = json.loads(gpumond("compare", "saved.json", MENDED, "--json"))
    assert compared == json.loads(gpumond("compare", ODD, MENDED, "--json"))
    change = compared["operators"][0]
    assert (change["name"], change["location"]["line"]) == ("aten::mm", 49)
    assert change["a_ms"] - change["b_ms"] == pytest.approx(13, abs=1)
    assert "Operators that changed" in gpumond("compare", ODD, MENDED)


@pytest.mark.parametrize(
    "frames",
    [["nn.Module: Net_0", "net.py(8): forward"], ["nn.Module: Net_0", "net_v2.py(3): forward"],
     ["net.py(3): forward"]],
    ids=["moved lines", "a copied file", "no modules"],
)  # fmt: skip
def test_what_changes_no_operator(frames):
    def trace(name, frames):
        made = MadeTrace()
        for depth, frame in enumerate(frames):
            made.frame(frame, depth, 20 - 2 * depth)
        return made.work("aten::mm", GEMM, 5, 900).write(name)

    a, b = trace("a.json", ["nn.Module: Net_0", "net.py(3): forward"]), trace("b.json", frames)
    assert json.loads(gpumond("compare", a, b, "--json"))["operators"] == []


def test_operators_on_the_cpu_are_not_said_to_equal_a_gpus():
    on_cpu = MadeTrace().step(0, 10).operator("aten::mm", 1, 8).write()
    assert "Operators that changed" not in gpumond("compare", ODD, on_cpu)


def test_compare_takes_the_captures_of_two_jobs(logdir):
    train(logdir)
    for name, trace in {"a.json": ODD, "b.json": MENDED}.items():
        report = json.loads(gpumond("report", logdir, "--json"))
        report["captures"] = json.loads(gpumond("report", trace, "--json"))["captures"]
        Path(name).write_text(json.dumps(report))
    assert "models.py:49" in gpumond("compare", "a.json", "b.json")
    assert "operators" not in json.loads(gpumond("compare", "a.json", logdir, "--json"))


def test_a_trace_is_compared_only_with_its_like(logdir):
    train(logdir)
    assert "two traces, or two jobs" in gpumond("compare", logdir, ODD, status=1)
    unmarked = MadeTrace().work("aten::mm", GEMM, 0, 9).write()
    assert "trace.json marks no steps" in gpumond("compare", ODD, unmarked, status=1)
