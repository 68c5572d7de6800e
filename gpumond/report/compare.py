"""Whether one run is slower than another, by more than their noise."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpumond.model.errors import GpumondError
from gpumond.report import units
from gpumond.report.build import Request, build_report
from gpumond.report.figures import REPORT_VERSION
from gpumond.report.load.reading import Progress

_PREFERRED_COUNTS = ("tokens", "samples")


@dataclass(frozen=True)
class Side:
    """As much of a report as a comparison needs."""

    name: str
    step_ms: float | None
    step_noise: float | None
    rates: Mapping[str, tuple[float, float | None]]  # per second, and its noise
    regions_ms: Mapping[str, float]
    kinds: Sequence[str]


@dataclass(frozen=True)
class Comparison:
    a: Side
    b: Side
    measure: str  # what was counted, or "step"
    slowdown: float  # of B against A, in time for the same work
    noise: float | None

    def exceeds(self, share: float) -> bool:
        """With 95% confidence. A run of one step has no known noise, and counts as it stands."""
        return self.slowdown - (self.noise or 0.0) > share

    @property
    def verdict(self) -> str:
        by = "the time of a step" if self.measure == "step" else f"{self.measure} a second"
        margin = "noise unknown" if self.noise is None else f"+-{self.noise:.1%}"
        if abs(self.slowdown) <= (self.noise or 0.0):
            return (
                f"B and A differ by no more than noise: {self.slowdown:+.1%} ({margin}), by {by}."
            )
        way = "more" if self.slowdown > 0 else "less"
        return f"B takes {abs(self.slowdown):.1%} {way} time than A ({margin}), by {by}."

    def to_json(self, fail_above: float | None) -> str:
        fields = {
            "version": REPORT_VERSION,
            "verdict": self.verdict,
            "a": self.a.name,
            "b": self.b.name,
            "measure": self.measure,
            "slowdown_percent": 100 * self.slowdown,
            "noise_percent": None if self.noise is None else 100 * self.noise,
            "failed": fail_above is not None and self.exceeds(fail_above),
        }
        return json.dumps(fields, indent=2)


def compare(a: Side, b: Side) -> Comparison:
    """By throughput where both counted one thing: a larger batch takes longer, and is faster."""
    shared = [name for name in (*_PREFERRED_COUNTS, *a.rates) if name in a.rates.keys() & b.rates]
    if shared:
        (rate_a, noise_a), (rate_b, noise_b) = a.rates[shared[0]], b.rates[shared[0]]
        measure, ratio = shared[0], rate_a / rate_b
    elif a.step_ms and b.step_ms:
        noise_a, noise_b = a.step_noise, b.step_noise
        measure, ratio = "step", b.step_ms / a.step_ms
    else:
        name = b.name if a.step_ms else a.name
        raise GpumondError(f"{name} has no training steps to compare. Loop over timer.steps().")
    noise = None if noise_a is None or noise_b is None else ratio * math.hypot(noise_a, noise_b)
    return Comparison(a, b, measure, ratio - 1, noise)


def load_side(paths: Sequence[Path], progress: Progress | None = None) -> Side:
    """From the latest job of some log directories, or from a report that was saved as JSON."""
    if not paths[0].is_file():
        return _side(build_report(Request(paths), progress)[0].as_dict(), paths)
    try:
        report = json.loads(paths[0].read_bytes())
        if report["version"] > REPORT_VERSION:
            raise GpumondError(f"{paths[0]} is a report of a later version. Upgrade gpumond.")
        return _side(report, paths)
    except OSError as error:
        raise GpumondError(f"Cannot read {paths[0]}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        advice = "Give a log directory, or what `gpumond report --json` printed"
        raise GpumondError(f"{paths[0]} is not a report. {advice}.") from None


def _side(report: Mapping[str, Any], paths: Sequence[Path]) -> Side:
    if (job := report["job"]) is None:
        raise GpumondError(f"{units.listed(paths)} holds no job. Time one with gpumond.client.")
    steps = job["steps"] or {}
    return Side(
        name=job["name"],
        step_ms=float(steps["mean_ms"]) if steps else None,
        step_noise=steps.get("noise"),
        rates={
            name: (float(rate["per_second"]), rate["noise"])
            for name, rate in job["throughput"].items()
            if rate["per_second"] and "/" not in name  # a slash marks a phase's
        },
        regions_ms={r["path"]: float(r["ms_per_step"]) for r in job["regions"] if r["in_steps"]},
        kinds=[finding["kind"] for finding in report["findings"]],
    )
