"""Whether one run is slower than another, by more than their noise."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gpumond.model.captures import Capture, capture_of
from gpumond.model.errors import GpumondError
from gpumond.model.printing import units
from gpumond.report.analyse.job_figures import CUT_OFF, FAILED
from gpumond.report.findings.capture.operator_changes import OperatorChange, operator_changes
from gpumond.report.findings.report import REPORT_VERSION

_PREFERRED_COUNTS = ("tokens", "samples")
_TRACE = "a trace"


class Estimate(NamedTuple):
    value: float
    noise: float | None  # half of its 95% interval, as a share of it

    def over(self, other: "Estimate") -> "Estimate":
        known = self.noise is not None and other.noise is not None
        noise = math.hypot(self.noise or 0, other.noise or 0) if known else None
        return Estimate(self.value / other.value, noise)

    @property
    def margin(self) -> float | None:
        return None if self.noise is None else self.value * self.noise


@dataclass(frozen=True)
class ComparedRun:
    """One side of a comparison: the figures that it needs of a report."""

    name: str
    origin: object  # the same in each report of one job, though its name may gain a number
    state: str
    step_ms: Estimate | None
    usual_share: Estimate | None  # the median step over the mean
    rates: Mapping[str, Estimate]  # per second
    regions_ms: Mapping[str, float]
    kinds: Sequence[str]
    capture: Capture | None = None  # the latest of its lead rank


@dataclass(frozen=True)
class Comparison:
    a: ComparedRun
    b: ComparedRun
    measure: str  # what was counted, or "step"
    ratio: Estimate  # B's time over A's, for the same work
    usual_ratio: Estimate | None  # the same without pauses, which make a mean very uncertain

    @property
    def slowdown(self) -> float:
        return self.ratio.value - 1

    def exceeds(self, share: float) -> bool:
        """With 95% confidence. A run of one step has no known noise, and counts as it stands."""
        ratios = filter(None, [self.ratio, self.usual_ratio])
        is_sure = any(ratio.value - (ratio.margin or 0.0) > 1 + share for ratio in ratios)
        return is_sure and self.slowdown > share

    def failure(self, share: float | None) -> str | None:
        """Why B does not pass a gate of this slowdown."""
        if share is None:
            return None
        if self.b.state in (FAILED, CUT_OFF):
            return f"B did not finish: it {'failed' if self.b.state == FAILED else 'was cut off'}."
        return f"B is more than {100 * share:g}% slower than A." if self.exceeds(share) else None

    @property
    def operators(self) -> list[OperatorChange] | None:
        """None unless both sides have a capture."""
        if self.a.capture is None or self.b.capture is None:
            return None
        return operator_changes(self.a.capture, self.b.capture)

    @property
    def is_same_job(self) -> bool:
        return self.a.origin == self.b.origin

    @property
    def verdict(self) -> str:
        same = " But A and B are the same job." if self.is_same_job else ""
        return self._difference() + self._difference_in_work() + same

    def _difference_in_work(self) -> str:
        """The profiler stretches a trace's steps, but hardly its kernels."""
        if self.a.state != _TRACE or not self.a.regions_ms["busy"]:
            return ""
        change = self.b.regions_ms["busy"] / self.a.regions_ms["busy"] - 1
        return f" Without the idle time, the change is {change:+.1%}."

    def _difference(self) -> str:
        by = "the time of a step" if self.measure == "step" else f"{self.measure} a second"
        margin = self.ratio.margin
        noise = "noise unknown" if margin is None else f"+-{margin:.1%}"
        if abs(self.slowdown) <= (margin or 0.0) and not self.exceeds(0):
            return f"B and A differ by no more than noise: {self.slowdown:+.1%} ({noise}), by {by}."
        if self.slowdown <= (margin or 0.0) and self.slowdown > 0 and self.usual_ratio:
            noise = f"its usual step {self.usual_ratio.value - 1:.1%}; pauses blur the rest"
        way = "more" if self.slowdown > 0 else "less"
        return f"B takes {abs(self.slowdown):.1%} {way} time than A ({noise}), by {by}."

    def to_json(self, fail_above: float | None) -> str:
        margin = self.ratio.margin
        fields: dict[str, object] = {
            "version": REPORT_VERSION,
            "verdict": self.verdict,
            "a": self.a.name,
            "b": self.b.name,
            "same_job": self.is_same_job,
            "measure": self.measure,
            "slowdown_percent": 100 * self.slowdown,
            "noise_percent": None if margin is None else 100 * margin,
            "failed": self.failure(fail_above) is not None,
        }
        if (changes := self.operators) is not None:
            fields["operators"] = [asdict(change) for change in changes]
        return json.dumps(fields, indent=2)


def compare(a: ComparedRun, b: ComparedRun) -> Comparison:
    """By throughput where both counted one thing: a larger batch takes longer, and is faster."""
    _check_alike(a, b)
    shared = [name for name in (*_PREFERRED_COUNTS, *a.rates) if name in a.rates.keys() & b.rates]
    if shared:
        measure, ratio = shared[0], a.rates[shared[0]].over(b.rates[shared[0]])
    elif a.step_ms and b.step_ms:
        measure, ratio = "step", b.step_ms.over(a.step_ms)
    else:
        name = b.name if a.step_ms else a.name
        raise GpumondError(f"{name} has no training steps to compare. Loop over timer.steps().")
    usual = None
    if a.usual_share and b.usual_share:
        shares = b.usual_share.over(a.usual_share)
        usual = Estimate(ratio.value * shares.value, shares.noise)
    return Comparison(a, b, measure, ratio, usual)


def _check_alike(a: ComparedRun, b: ComparedRun) -> None:
    traces = [run.capture for run in (a, b) if run.state == _TRACE and run.capture]
    if len(traces) == 1:
        raise GpumondError("The profiler slows a trace's steps. Compare two traces, or two jobs.")
    unmarked = [capture.trace for capture in traces if capture.steps is None]
    if len(unmarked) == 1:
        raise GpumondError(f"{unmarked[0]} marks no steps. Call the profiler's step() after each.")


def compared_run(report: Mapping[str, Any], paths: Sequence[Path]) -> ComparedRun:
    """From a report's JSON, which was read from `paths`."""
    if command := report.get("command"):
        how = f"ended with {command['error']}, and " if command["error"] else ""
        where = f"The latest command of {units.listed(paths)}, {command['name']},"
        raise GpumondError(f"{where} {how}has timed no region.")
    captures = [Capture.from_dict(fields) for fields in report.get("captures", ())]
    kinds = [finding["kind"] for finding in report["findings"]]
    if report["job"] is None and captures:
        return _compared_trace(captures[-1], kinds)
    if (job := report["job"]) is None:
        raise GpumondError(f"{units.listed(paths)} holds no job. Time one with gpumond.client.")
    step_ms = usual_share = None
    if (steps := job["steps"]) and steps["mean_ms"]:
        step_ms = Estimate(float(steps["mean_ms"]), steps["noise"])
        if steps["p50_noise"] is not None:
            usual_share = Estimate(steps["p50_ms"] / steps["mean_ms"], steps["p50_noise"])
    return ComparedRun(
        name=job["name"],
        origin=(job["began"], job["ranks"][0]["host"], job["ranks"][0]["pid"]),
        state=job["state"],
        step_ms=step_ms,
        usual_share=usual_share,
        rates={
            name: Estimate(float(rate["per_second"]), rate["noise"])
            for name, rate in job["throughput"].items()
            if rate["per_second"] and "/" not in name  # a slash marks a phase's
        },
        regions_ms={r["path"]: float(r["ms_per_step"]) for r in job["regions"] if r["in_steps"]},
        kinds=kinds,
        capture=capture_of(captures, job["lead_rank"]) if captures else None,
    )


def _compared_trace(capture: Capture, kinds: Sequence[str]) -> ComparedRun:
    """A trace that marks no steps counts as one."""
    totals_ms = {"step": capture.duration_ms, "busy": capture.busy_ms}
    totals_ms |= {each.name: each.ms for each in capture.classes}
    return ComparedRun(
        name=capture.trace,
        origin=(capture.duration_ms, capture.operators),
        state=_TRACE,
        step_ms=Estimate(capture.step_ms, None),
        usual_share=None,
        rates={},
        regions_ms={name: capture.per_step(ms) for name, ms in totals_ms.items()},
        kinds=kinds,
        capture=capture,
    )
