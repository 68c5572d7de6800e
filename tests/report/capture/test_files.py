"""Trace files as they really come."""

import gzip
import json
import tracemalloc
from pathlib import Path

import pytest

from gpumond.model.errors import GpumondError
from gpumond.report.analyse.capture.summary import summarize_trace
from gpumond.report.read import trace_file
from tests.report.capture.support import GEMM, MadeTrace, report_on


def made(count=3):
    trace = MadeTrace()
    for number in range(count):
        trace.work("aten::mm", GEMM, 100 * number, 100, shapes=[[8, 8], [8, 8]])
    return trace


def summary_of(data, name="trace.json"):
    Path(name).write_bytes(data)
    return summarize_trace(Path(name))


@pytest.mark.parametrize(
    "saved",
    [
        gzip.compress,
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: json.dumps(json.loads(data), sort_keys=True, separators=",:").encode(),
        lambda data: json.dumps(dict(reversed(json.loads(data).items()))).encode(),
        lambda data: data.replace(b"}\n ]\n}", b"},\n ]\n}"),
    ],
)
def test_the_way_it_was_saved_changes_nothing(saved):
    data = made().text().encode()
    assert summary_of(saved(data)) == summary_of(data)


def test_events_may_straddle_reads_and_come_in_any_order(monkeypatch):
    trace = made(50)
    expected = trace.capture()
    monkeypatch.setattr(trace_file, "_LONGEST_VALUE", 500)
    trace.events.reverse()
    assert trace.capture() == expected


def test_a_bare_list_of_events_is_a_trace():
    assert summary_of(json.dumps(made().events).encode()).operators[0].calls == 3


def test_a_trace_is_known_by_its_content():
    assert report_on(made().write("profile.out")).captures[0].operators[0].calls == 3


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_wherever_it_is_cut_the_message_says_so(pack):
    data = pack(made(1).text().encode())
    for length in range(2, len(data)):
        with pytest.raises(GpumondError, match="is cut short"):
            summary_of(data[:length])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_limit_is_on_the_unpacked_size(pack, monkeypatch):
    monkeypatch.setattr(trace_file, "MAX_TRACE_BYTES", 2_000_000)
    with pytest.raises(GpumondError, match="too large: the limit is 2 MB, unpacked"):
        summary_of(pack(b" " * 2_000_001))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"step,loss\n1,2\n", "is not a torch.profiler trace"),
        (b'{"version": 1, "findings": []}', "is not a torch.profiler trace"),
        (b"{'a': 1}", "is not a torch.profiler trace"),
        (b'{"traceEvents": []}', "holds no operators or kernels"),
        (b'[1, null, {"ph": "X", "cat": "v8", "name": "x"}]', "holds no operators or kernels"),
        (b"\x1f\x8b" + bytes(range(64)), "cannot be unpacked"),
        (b'{"traceEvents": [' + b'{"ph": ?},' * 2000 + b"]}", "its events are not JSON"),
    ],
    ids=range(8),
)
def test_what_is_no_trace_is_named_for_what_it_is(data, message):
    with pytest.raises(GpumondError, match=message):
        summary_of(data)


def test_unescaped_names_cost_at_most_their_own_event():
    trace = made().frame("train.py(1): BYTES", 0, 300).frame("QUOTE", 0, 1).frame("last", 0, 1)
    data = trace.text().encode().replace(b"BYTES", b"\xff\t").replace(b"QUOTE", b'a"b')
    Path("trace.json").write_bytes(data)
    report = report_on(Path("trace.json"))
    assert report.captures[0].operators[0].location.function == "\ufffd\t"
    assert report.skipped == ["1 damaged event of trace.json"]


@pytest.mark.parametrize(
    "change",
    [{"ts": None}, {"ts": float("nan")}, {"dur": -1}, {"dur": 1e400}, {"name": 7}, {"args": 3}],
)
def test_an_event_with_senseless_values_is_counted_and_left_out(change):
    trace = made()
    trace.events[-1] |= change
    capture = trace.capture()
    assert (capture.damaged_events, capture.span_ms) == (1, pytest.approx(0.2))


def test_work_of_no_length_breaks_nothing():
    report = MadeTrace().kernel(GEMM, 0, 0, 0).report()
    assert report.captures[0].span_ms == 0
    json.dumps(report.as_dict(), allow_nan=False)


def test_the_file_is_never_in_memory_whole(monkeypatch):
    monkeypatch.setattr(trace_file, "_LONGEST_VALUE", 20_000)
    trace = made(500)
    for event in trace.events:
        event["args"]["unused"] = "x" * 3000
    path = trace.write()
    tracemalloc.start()
    summarize_trace(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < path.stat().st_size / 3
