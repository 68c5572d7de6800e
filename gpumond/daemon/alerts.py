"""Deciding when a GPU's alert fires, and when it is resolved."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator

from gpumond.daemon.alert_rules import RULES
from gpumond.daemon.settings import DaemonSettings
from gpumond.model.alerts import FIRING, GPU_ALERTS, RESOLVED
from gpumond.model.faults import Say
from gpumond.model.samples import Gpu, GpuKey, Incident, Sample


@dataclasses.dataclass
class _Debouncer:
    """One alert's state. It flips only when the condition has differed for the hold time."""

    firing: bool = False
    differs_since: int | None = None

    def flips(self, has_problem: bool, step: int, hold_steps: int) -> bool:
        if has_problem == self.firing:
            self.differs_since = None
            return False
        if self.differs_since is None:
            self.differs_since = step
        if step - self.differs_since < hold_steps:
            return False
        self.firing, self.differs_since = has_problem, None
        return True


_Debouncers = dict[int | None, _Debouncer]  # by Xid code


class Alerts:
    """The state of every alert. Time is counted in steps, so that clock jumps do not matter."""

    def __init__(self, settings: DaemonSettings, say: Say) -> None:
        self._settings = settings
        self._names = [name for name in settings.alerts if name in GPU_ALERTS]
        self._say = say
        self._hold_steps = math.ceil(round(settings.alert_hold_s / settings.interval_s, 6))
        self._debouncers: dict[tuple[GpuKey, str], _Debouncers] = defaultdict(dict)

    def review(self, sample: Sample) -> Sample:
        """The sample, with an incident added for each alert that it fires or resolves."""
        if sample.gpu is None:
            return sample
        gpu, find = sample.gpu, self._ended if sample.removed else self._changes
        changes = [change for name in self._names for change in find(name, gpu, sample)]
        if not changes:
            return sample
        for change in changes:
            self._say(change.message)
        return dataclasses.replace(sample, incidents=(*sample.incidents, *changes))

    def _ended(self, name: str, gpu: Gpu, sample: Sample) -> Iterator[Incident]:
        for code, debouncer in self._debouncers.pop((gpu.key, name), {}).items():
            if debouncer.firing:
                yield _incident(RESOLVED, f"Resolved: GPU {gpu.label} is gone.", name, code, sample)

    def _changes(self, name: str, gpu: Gpu, sample: Sample) -> Iterator[Incident]:
        rule, debouncers = RULES[name], self._debouncers[gpu.key, name]
        problems = rule.find(sample, self._settings)
        if problems is None:
            if not sample.up:  # time spent down counts toward neither firing nor resolving
                for debouncer in debouncers.values():
                    debouncer.differs_since = None
            return
        for code in problems:
            debouncers.setdefault(code, _Debouncer())
        for code, debouncer in debouncers.items():
            has_problem = code in problems
            hold_steps = 0 if has_problem and rule.fires_at_once else self._hold_steps
            if (has_problem or sample.up) and debouncer.flips(has_problem, sample.step, hold_steps):
                if has_problem:
                    kind, message = FIRING, f"Alert: GPU {gpu.label} {problems[code]}"
                else:
                    detail = rule.resolved.format(code)
                    kind, message = RESOLVED, f"Resolved: GPU {gpu.label} {detail}"
                yield _incident(kind, message, name, code, sample)


def _incident(kind: str, message: str, alert: str, code: int | None, sample: Sample) -> Incident:
    assert sample.gpu
    index, gpu_instance, _ = sample.gpu.place
    wall_time = sample.wall_time
    return Incident(kind, index, wall_time, message, code, alert=alert, gpu_instance=gpu_instance)
