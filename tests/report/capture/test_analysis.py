"""The summary and the rules, on traces whose truth is known."""

from dataclasses import replace

import pytest

from gpumond.model.locations import Location
from gpumond.model.trace_marks import line_mark
from gpumond.report.analyse.capture.flops import flops_of
from gpumond.report.analyse.capture.frames import frame_named
from gpumond.report.analyse.capture.peaks import peak_tflops
from gpumond.report.build import Request, build_report
from gpumond.report.findings.capture.kernels import kernel_hints, slow_kernels
from gpumond.report.read.traces import Inputs
from tests.report.capture.support import (
    ALIGN1,
    AUTOGRAD,
    GEMM,
    NCCL,
    SGEMM,
    MadeTrace,
    report_on,
)
from tests.report.simulation import running

NODE = "autograd::engine::evaluate_function: MmBackward0"


def causes(trace):
    return [finding.cause for finding in trace.report().findings]


def test_idle_and_exposed_time_count_all_streams_once():
    trace = MadeTrace().kernel(GEMM, 0, 1000, 3000).kernel(GEMM, 2, 9000, 1000)
    trace.kernel(NCCL, 4, 2000, 4000, stream=8).kernel(NCCL, 6, 5000, 2000, stream=9)
    capture = trace.capture()
    assert (capture.span_ms, capture.idle_ms) == (9, 2)
    assert (capture.communication_ms, capture.exposed_communication_ms) == (5, 3)
    assert "already queued" in capture.gaps[0].call


def test_communication_that_compute_hides_is_no_finding():
    trace = MadeTrace().kernel(GEMM, 0, 10, 5000).kernel(NCCL, 2, 100, 4000, stream=8)
    assert causes(trace) == []
    assert causes(trace.kernel(NCCL, 4, 5010, 1000, stream=8)) == ["exposed_communication"]


def test_of_several_ranks_the_least_exposed_tells_the_cost():
    def rank(number, waited_us):
        trace = MadeTrace(rank=number).step(0, 10_000).kernel(GEMM, 0, 0, 10_000 - waited_us)
        return trace.kernel(NCCL, 2, 10_000 - waited_us, waited_us).write(f"{number}.json")

    [finding] = report_on(rank(0, 6000), rank(1, 2000)).findings
    assert (finding.rank, finding.cost.ms_per_step) == (1, 2)
    assert report_on(rank(0, 6000), rank(1, 100)).findings == []


def test_backward_finds_its_forward_among_threads_with_the_same_numbers():
    trace = MadeTrace().frame("train.py(5): first", 0, 9).frame("train.py(9): second", 10, 9)
    trace.frame("data.py(1): load", 0, 50, thread=3).frame("train.py(20): main", 90, 200)
    for start, number, thread in [(1, 7, 1), (11, 7, 1), (12, 8, 1), (20, 7, 3)]:
        trace.operator("aten::t", start, 0.5, thread, **{"Sequence number": number})
    for start, number in [(100, 8), (150, 7)]:
        trace.operator(NODE, start, 20, AUTOGRAD, **{"Sequence number": number, "Fwd thread id": 1})
    trace.work("aten::mm", GEMM, 151, 50, thread=AUTOGRAD)
    trace.operator("autograd::engine::evaluate_function: AccumulateGrad", 200, 10, AUTOGRAD)
    trace.work("aten::add_", "elementwise_kernel", 201, 5, thread=AUTOGRAD)
    places = [(each.location.function, each.backward) for each in trace.capture().operators]
    assert places == [("second", True), ("main", True)]


def test_old_traces_with_whole_microseconds_keep_their_operators():
    trace = MadeTrace().add("Operator", "aten::mm", 10, 5).add("Operator", "aten::relu", 15, 5)
    trace.add("Runtime", "cudaLaunchKernel", 14, 0, correlation=1)
    trace.add("Runtime", "cudaLaunchKernel", 20, 0, correlation=2)
    trace.add("Kernel", GEMM, 30, 9, correlation=1).add("Kernel", "k", 40, 1, correlation=2)
    assert [each.name for each in trace.capture().operators] == ["aten::mm", "aten::relu"]


def test_without_stacks_an_annotation_is_the_place():
    trace = MadeTrace().add("user_annotation", "encoder", 0, 50).work("aten::mm", SGEMM, 1, 900)
    assert trace.report().findings[0].title.endswith("most of all in encoder")


def test_a_step_in_which_nothing_happens_is_not_counted():
    trace = MadeTrace().step(0, 100).step(100, 100).step(200, 900)
    capture = trace.work("aten::mm", GEMM, 1, 90).work("aten::mm", GEMM, 101, 90).capture()
    assert (capture.steps, capture.step_ms) == (2, 0.1)


def test_a_gap_is_shared_among_the_calls_that_filled_it():
    trace = MadeTrace().step(0, 3300).frame("train.py(3): main", 0, 3300).kernel(GEMM, 0, 0, 100)
    trace.add("user_annotation", "enumerate(DataLoader)#next", 100, 2400)
    trace.add("overhead", "Activity Buffer Request", 2500, 800, thread=-1)
    capture = trace.kernel(GEMM, 3299, 3300, 100).capture()
    assert [(gap.call, gap.ms) for gap in capture.gaps] == [
        ("enumerate(DataLoader)#next", 2.4),
        ("(the profiler's own work)", 0.8),
    ]
    assert capture.idle_share == pytest.approx(2.4 / 3.4)


def test_slow_kernels_on_a_gpu_that_mostly_waits_are_a_hint():
    trace = MadeTrace().step(0, 10_000)
    for number in range(100):
        trace.work("aten::mm", SGEMM, 100 * number, 10)
    report = trace.report()
    assert [finding.kind for finding in report.findings] == ["gpu_idle"]
    assert [hint.cause for hint in report.hints] == ["fp32"]


@pytest.mark.parametrize(
    ("lines_known", "busy_share", "kind"),
    [
        ("none", 0.4, "gpu_idle"),
        ("function", 0.4, "slow_kernels"),
        ("function", 0.12, "gpu_idle"),
        ("exact", 0.12, "slow_kernels"),
        ("exact", 0.05, "gpu_idle"),
    ],
)
def test_the_more_the_profiler_records_the_more_idle_time_is_its_own(lines_known, busy_share, kind):
    trace = MadeTrace().step(0, 10_000)
    if lines_known != "none":
        trace.frame("train.py(3): main", 0, 10_000)
    if lines_known == "exact":
        trace.add("user_annotation", line_mark(Location("train.py", 5, "main")), 0, 0)
    for number in range(100):
        trace.work("aten::mm", SGEMM, 100 * number, 100 * busy_share)
    report = trace.report()
    assert report.captures[0].lines_known == lines_known
    assert report.findings[0].kind == kind


def test_the_saving_of_half_precision_depends_on_the_card():
    def saving(*card):
        findings = MadeTrace(*card).step(0, 10).work("aten::mm", SGEMM, 0, 1000).report().findings
        return [round(finding.cost.ms_per_step, 2) for finding in findings]

    assert saving("NVIDIA A100-SXM4-80GB", 8) == [0.9]
    assert saving("NVIDIA GeForce RTX 4090", 8) == [0.5]
    assert saving("Tesla P100", 6) == []


def test_an_odd_batch_is_not_what_to_pad_and_a_narrow_head_needs_none():
    wide = MadeTrace().work("aten::mm", ALIGN1, 0, 1000, shapes=[[1577, 768], [768, 101]])
    assert wide.report().findings[0].advice.startswith("Pad 101 to 104 where")
    assert causes(MadeTrace().work("aten::mm", ALIGN1, 0, 999, shapes=[[64, 768], [768, 10]])) == []


@pytest.mark.parametrize(
    ("product", "softmax", "expected"),
    [
        ("aten::bmm", "aten::_softmax", ["unfused_attention"]),
        ("aten::mm", "aten::_softmax", []),
        ("aten::bmm", "aten::_log_softmax", []),
    ],
)
def test_only_a_softmax_between_batched_products_is_attention(product, softmax, expected):
    trace = MadeTrace().work(product, GEMM, 0, 500).work(softmax, "k", 500, 500)
    assert causes(trace.work(product, GEMM, 1000, 500)) == expected


def test_batch_norm_with_few_channels_gains_more_from_channels_last():
    def saving(channels):
        trace = MadeTrace().work("aten::cudnn_convolution", "nchwToNhwcKernel", 0, 10)
        norm = "aten::native_batch_norm_backward", "batch_norm_backward_kernel<float>"
        trace.work(*norm, 10, 1000, shapes=[[128, channels, 56, 56]])
        return trace.capture().slow_work[0].saving_ms

    assert saving(32) > 2 * saving(256)


def test_a_job_sets_the_saving_against_its_own_steps_and_the_latest_capture(logdir):
    with running(logdir) as rank:
        for _ in rank.timer.steps(range(60)):
            rank.work(1, 20)
    _, account = build_report(Request([logdir]))
    slow = MadeTrace().step(0, 50_000).work("aten::mm", SGEMM, 0, 10_000).capture()
    account.captures = [replace(slow, rank=None)]
    [finding] = slow_kernels(account)
    assert finding.cost.share == pytest.approx(9 / 20, rel=0.02)
    account.captures.append(MadeTrace().step(0, 10).work("aten::mm", GEMM, 0, 900).capture())
    assert [*slow_kernels(account), *kernel_hints(account)] == []


@pytest.mark.parametrize(
    ("file", "is_own"),
    [
        ("train.py", True),
        ("mypackage/torch_models.py", True),
        ("/home/me/my (old) work/net.py", True),
        ("<ipython-input-3-abc>", True),
        ("torch/nn/functional.py", False),
        ("einops/einops.py", False),
        ("contextlib.py", False),
        ("<frozen runpy>", False),
        ("/venv/lib/python3.12/site-packages/other/layer.py", False),
        ("/cache/torchinductor_me/ab/cab.py", False),
    ],
)
def test_the_users_frames_are_told_from_libraries(file, is_own):
    assert bool(frame_named(f"{file}(12): forward").own) == is_own


def test_a_peak_is_given_only_for_a_card_that_is_known():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA L40S", "NVIDIA L4", "Tesla T4"]
    assert [peak_tflops(name, "half") for name in names] == [989, 756, 362, 121, 65]
    others = ["NVIDIA RTX A4000", "NVIDIA A100 MIG 1g.5gb", "NVIDIA GeForce RTX 4090 Laptop GPU"]
    assert [peak_tflops(name, "half") for name in others] == [None] * 3


def test_a_convolution_whose_stride_was_not_recorded_has_no_flops():
    assert flops_of("aten::convolution", Inputs(((8, 3, 32, 32), (4, 3, 3, 3)))) is None
