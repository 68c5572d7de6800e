"""Traces that the installed torch writes, with the marks of a capture."""

import inspect
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from gpumond.client.probes.capture.line_marks import LineMarks
from gpumond.report.analyse.capture.summary import summarize_trace


def captured(step):
    marks = LineMarks()
    with torch.profiler.profile(record_shapes=True, with_stack=True) as profiler:
        marks.start()
        step()
        marks.stop()
    profiler.export_chrome_trace("trace.json")
    return summarize_trace(Path("trace.json"))


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


def places(capture, name):
    return {(each.location.line, each.backward) for each in capture.operators if each.name == name}


def scaled(x):
    return x * 2


def attend(x):
    scores = scaled(x) @ x.mT
    weights = scores.softmax(-1)
    return weights @ x


def test_operators_with_no_python_call_get_their_exact_line():
    x = torch.randn(2, 64, 8, requires_grad=True)
    capture = captured(lambda: attend(x).sum().backward())
    lines = line_of(attend, "x.mT"), line_of(attend, "weights @")
    assert places(capture, "aten::bmm") == {(n, back) for n in lines for back in (False, True)}
    assert (capture.device, capture.span_ms, capture.lines_known) == ("cpu", None, "exact")
    assert sys.gettrace() is None
    slow = {each.cause: each.operator.location.line for each in capture.slow_work}
    assert slow["unfused_attention"] == line_of(attend, ".softmax")
    assert "fp32" not in slow


def test_flops_agree_with_torchs_own_counter():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1),
        nn.Conv2d(8, 8, (3, 1), dilation=2),
        nn.ConvTranspose2d(8, 4, 2, stride=2),
        nn.Linear(32, 5),
    )

    def step():
        model(torch.randn(2, 3, 32, 32)).sum().backward()

    with FlopCounterMode(display=False) as counter:
        step()
    operators = captured(step).operators
    flops = sum(each.tflops * each.self_ms * 1e9 for each in operators if each.tflops)
    assert flops == pytest.approx(counter.get_total_flops())


def test_marks_compile_nothing_and_compiled_work_goes_to_its_call():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(attend, backend=backend)

    def step():
        compiled(torch.ones(2, 4, 8))

    step()
    frames = dict(torch._dynamo.utils.counters["frames"])
    capture = captured(step)
    assert (len(graphs), torch._dynamo.utils.counters["frames"]) == (1, frames)
    assert places(capture, "aten::bmm") == {(line_of(step, "compiled("), False)}


def test_a_debugger_keeps_its_place():
    def debugger(*_):
        return None

    sys.settrace(debugger)
    try:
        capture = captured(lambda: attend(torch.ones(2, 4, 8)))
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(None)
    assert capture.lines_known == "function"
