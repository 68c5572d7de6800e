"""The findings on real traces, against the savings that were measured without the profiler."""

import dataclasses
import json
from pathlib import Path

import pytest

from gpumond.model.captures import Capture
from tests.report.capture.support import RECORDED, recorded, report_on
from tests.support.daemons import CHECKOUT

STEP_MS = json.loads((RECORDED / "step_ms.json").read_text())
FAULTY = [case for case in STEP_MS if "mended" not in case]
LINES = {
    "gpt-fp32": 49,
    "gpt-unaligned": 49,
    "gpt-unfused_attention": 26,
    "mlp-unaligned": 81,
    "resnet-memory_layout": 101,
    "ranker-operator": 183,
}
CALLS = {"graph": "record.py:64", "compile": "record.py:46", "overhead": "record.py:46"}


def shared_trace(name):
    path = Path(CHECKOUT).parent / "shared" / "traces" / name
    if not path.exists():
        pytest.skip("other people's traces are not part of the project")
    return path


@pytest.mark.parametrize("case", FAULTY)
def test_the_cause_and_line_come_first_with_a_fair_estimate(case):
    model, fault, mode = case.split("-")
    [finding] = recorded(case).findings
    assert (finding.kind, finding.cause or "operator") == ("slow_kernels", fault)
    assert str(finding.location) == (CALLS.get(mode) or f"models.py:{LINES[f'{model}-{fault}']}")
    real_ms = STEP_MS[case] - STEP_MS[f"{model}-mended-{mode}"]
    assert real_ms / 2 <= finding.cost.ms_per_step <= 2 * real_ms


@pytest.mark.parametrize("case", sorted(STEP_MS.keys() - FAULTY))
def test_nothing_is_raised_on_a_mended_model(case):
    assert recorded(case).findings == []


@pytest.mark.parametrize(
    ("case", "size", "padded"),
    [
        ("gpt-unaligned-eager", 50_257, 50_304),
        ("gpt-unaligned-compile", 50_257, 50_304),
        ("mlp-unaligned-eager", 2730, 2752),
    ],
)
def test_the_odd_dimension_is_named_with_its_padding(case, size, padded):
    [finding] = recorded(case).findings
    assert (finding.figures["dimension"], finding.figures["pad_to"]) == (size, padded)
    assert f"Pad {size:,} to {padded:,}" in finding.advice


def test_the_hint_to_compile_spoils_no_healthy_verdict():
    report = recorded("resnet-mended-graph")
    assert report.hints[0].cause == "unfused_elementwise"
    assert report.verdict.startswith("Healthy")
    assert not recorded("resnet-mended-compile").hints


def test_tf32_is_only_a_hint_though_attention_stays_in_fp32():
    report = recorded("vit_tf32")
    assert (report.findings, report.hints[0].cause) == ([], "tf32")


def test_the_advice_fits_how_attention_was_called():
    assert "need_weights=False" in recorded("mha_weights").findings[0].advice
    assert "fallen back" in recorded("mha_math").findings[0].advice
    assert recorded("mha_fused").findings == []


def test_backward_work_is_charged_to_its_forward_line():
    [capture] = recorded("gpt-unaligned-eager").captures
    backward, forward = capture.operators[:2]
    assert (backward.name, backward.backward, forward.backward) == ("aten::mm", True, False)
    assert backward.location == forward.location == capture.lines[0].location
    assert (forward.module, forward.inputs) == ("Gpt/Linear", "bfloat16 8192x768, 768x50257")
    assert (capture.steps, forward.calls, backward.calls) == (2, 2, 4)
    assert forward.tflops == pytest.approx(2 * 2 * 8192 * 768 * 50257 / forward.self_ms / 1e9)
    assert forward.peak_tflops == 989


def test_the_flops_of_a_step_are_those_of_the_model():
    [capture] = recorded("gpt-mended-eager").captures
    tokens, weights = 8 * 1024, 4 * 12 * 768**2 + 768 * 50_304
    attention = 4 * 3.5 * (4 * tokens * 1024 * 768 / 2)
    flops = capture.tflops * capture.step_ms * 1e9
    assert flops == pytest.approx(6 * tokens * weights + attention)


def test_a_graph_has_the_classes_of_the_same_step_run_eagerly():
    eager, graph = (recorded(f"gpt-mended-{mode}").captures[0] for mode in ("eager", "graph"))
    expected = {
        each.name: pytest.approx(each.ms, abs=0.02 * eager.work_ms) for each in eager.classes
    }
    assert {each.name: each.ms for each in graph.classes} == expected
    assert graph.tflops is None


def test_torchs_own_stacks_give_the_function():
    report = recorded("user_stacks")
    location = report.findings[0].location
    assert (location.file, location.line, location.function) == ("models.py", 19, "attend")
    assert report.not_measured[0].startswith("Exact lines")


def test_kernels_alone_tell_the_cause():
    report = recorded("user_cuda_only")
    [finding] = report.findings
    assert (finding.cause, finding.location, finding.cost.ms_per_step) == ("unaligned", None, None)
    assert len(report.not_measured) == 3


def test_a_gap_names_the_hosts_call_and_the_sync_before_it():
    [finding] = recorded("stalled").findings
    assert finding.title == "The GPU is idle during sleep() at extra.py:22"
    assert "aten::item at extra.py:21" in finding.evidence[1]
    assert finding.cost.ms_per_step == pytest.approx(10, abs=1)


def test_a_summary_is_small_and_comes_back_from_json():
    [capture] = recorded("gpt-unaligned-eager").captures
    text = json.dumps(dataclasses.asdict(capture) | {"of a later version": 1})
    assert Capture.from_dict(json.loads(text)) in {capture}
    assert len(text) < 50_000


def test_one_rank_of_eight_gives_the_known_figures():
    report = report_on(shared_trace("a100_rank3_of_8.json.gz"))
    [capture] = report.captures
    figures = capture.span_ms, capture.idle_ms
    figures += capture.communication_ms, capture.exposed_communication_ms
    assert [round(ms, 1) for ms in figures] == [464.6, 76.0, 163.5, 86.6]
    assert (capture.rank, report.findings[0].cause) == (3, "exposed_communication")


def test_a_trace_with_no_gpu_work_has_no_gpu_figures():
    report = report_on(shared_trace("cpu_only.json.gz"))
    [capture] = report.captures
    assert (capture.rank, capture.span_ms, capture.idle_ms) == (34, None, None)
    assert capture.operators[0].name == "gloo:all_reduce"
    assert not report.verdict.startswith("Healthy")
