"""The figures of a point that a heartbeat repeats."""

from gpumond.model.health.heartbeats import Pace
from gpumond.model.metrics.client_tags import rates
from gpumond.model.points import Point, Throughput

_RATES_KEPT = 4


def pace_of(point: Point | None) -> Pace | None:
    if point is None or (steps := point.steps) is None:
        return None
    step_ms, waits_ms = (steps.ended - steps.began) * 1e3 / steps.count, []
    for site, stats in point.regions.items():
        mean_ms = (stats.gpu_ms if stats.gpu_ms.weight else stats.host_ms).mean
        if mean_ms is None or not site.in_training_step:
            continue
        if site.kind == "step" and not stats.host_ms.is_sampled:  # which leaves phases out
            step_ms = mean_ms
        elif site.role == "data" and site.parent == site.step:
            waits_ms.append(mean_ms * stats.calls / steps.count)
    in_training = {"": point.throughput.get("", Throughput())}
    per_second = [(name, _rounded(rate)) for name, rate in rates(in_training)][:_RATES_KEPT]
    data_ms = _rounded(sum(waits_ms)) if waits_ms else None
    return Pace(_rounded(step_ms), data_ms, tuple(per_second))


def _rounded(figure: float) -> float:
    return float(f"{figure:.4g}")
