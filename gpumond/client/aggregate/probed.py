"""Summing what the probes find, until a point takes it."""

from collections import deque
from dataclasses import replace

from gpumond.client.record.marks import End, FinishedRegion, Sample, SourceFile
from gpumond.model.probes import (
    Compile,
    Probed,
    Resources,
    Setup,
    Stacks,
    StackTime,
    add_time,
    folded,
)

STACKS_LOGGED = 48
_STACKS_HELD = 1024
_SAMPLES_HELD = 4096
_COMPILES_HELD = 256
_EVERY_POINT_UNTIL = 32  # after which the points between two that have stacks grow with the run
_MOST_POINTS_BETWEEN = 64


class ProbeSums:
    """A sample waits for the next training step to end: only then is it known to lie in one."""

    def __init__(self) -> None:
        self.waiting: deque[Sample] = deque()
        self.last_step: End | None = None  # its end may overtake a sample of it
        self._setup: Setup | None = None
        self._digests: dict[str, str] = {}
        self._stacks: Stacks = {}
        self._compiles: deque[Compile] = deque(maxlen=_COMPILES_HELD)
        self._resources: Resources | None = None
        self._points = self._due_at = 0

    def add(self, found: Sample | SourceFile | Setup | Compile | Resources) -> None:
        match found:
            case Sample():
                self._add_sample(found)
            case SourceFile(file, digest):
                self._digests[file] = digest
            case Setup():
                self._setup = found
            case Compile():
                self._compiles.append(found)
            case Resources():
                self._add_resources(found)

    def _add_sample(self, sample: Sample) -> None:
        if not sample.may_be_in_step:
            self._add(sample)
            return
        self.waiting.append(sample)
        self.place_samples()
        if len(self.waiting) == _SAMPLES_HELD:
            pairs = zip(list(self.waiting)[::2], list(self.waiting)[1::2], strict=True)
            self.waiting = deque(replace(kept, ms=kept.ms + other.ms) for other, kept in pairs)

    def _add_resources(self, now: Resources) -> None:
        if (earlier := self._resources) is not None:
            span_s = earlier.span_s + now.span_s

            def mean(before: float, after: float) -> float:
                return before + (after - before) * now.span_s / span_s

            now = replace(
                now,
                span_s=span_s,
                cores=mean(earlier.cores, now.cores),
                children_cores=mean(earlier.children_cores, now.children_cores),
                preempted=mean(earlier.preempted, now.preempted),
                in_steps=mean(earlier.in_steps, now.in_steps),
            )
        self._resources = now

    def place_samples(self) -> None:
        """Sum those up to the last step's end. An abandoned one may hold all after its loop."""
        if self.last_step is None:
            return
        step = FinishedRegion(*self.last_step)
        while self.waiting and self.waiting[0].time <= step.ended:
            sample = self.waiting.popleft()
            if sample.time >= step.start.began and step.outcome != "abandoned":
                self._add(replace(sample, stack=sample.stack._replace(scope="step")), step.host_ms)
            else:
                self._add(sample)

    def take(self, *, is_last: bool, has_steps: bool) -> Probed | None:
        """None unless it is due."""
        while self.waiting and (is_last or not has_steps):
            self._add(self.waiting.popleft())
        self._points += 1
        if self._points < self._due_at and not is_last:
            return None
        self._due_at = self._points + min(self._points // _EVERY_POINT_UNTIL, _MOST_POINTS_BETWEEN)
        stacks, compiles = folded(self._stacks, STACKS_LOGGED), list(self._compiles)
        resources, self._resources, self._stacks = self._resources, None, {}
        self._compiles.clear()
        if not (stacks or compiles or resources):
            return None
        return Probed(stacks, dict(self._digests), self._setup, compiles, resources)

    def _add(self, sample: Sample, step_ms: float = 0.0) -> None:
        add_time(self._stacks, sample.stack, StackTime(1, sample.ms, step_ms))
        if len(self._stacks) > 2 * _STACKS_HELD:
            self._stacks = folded(self._stacks, _STACKS_HELD)
