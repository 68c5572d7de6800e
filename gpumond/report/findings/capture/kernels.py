"""What a capture shows of the GPU's time: slow kernels, exposed communication, and idle gaps."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gpumond.model.captures import Capture, Gap, Operator, SlowWork
from gpumond.model.printing import units
from gpumond.model.printing.text import counted
from gpumond.report.analyse.account import Account
from gpumond.report.findings.capture.kernel_advice import at_place, wording_of
from gpumond.report.findings.finding import Cost, Finding

# As shares of the time in which work ran, which the profiler does not stretch.
SAVING_SHARE = 0.05
FUSIBLE_SHARE = 0.4
DOMINANT_SHARE, NOTABLE_SHARE = 0.3, 0.15
# As shares of the step.
COMMUNICATION_SHARE = 0.1
BUSY_SHARE = 1 / 3
HEALTHY_IDLE_SHARE = 0.25
ONE_CALL_SHARE, LONG_GAP_SHARE = 0.25, 0.1
IDLE_SHARE = 0.5
# Stacks slow the host, and line marks up to twice as much again. Together they can make a step
# that is all GPU work 7 times as long.
IDLE_SHARE_WITH_STACKS, IDLE_SHARE_WITH_MARKS = 0.85, 0.92

_ONE_CALL_OF_ALL = 0.7
_ONLY_HINTS = ("unfused_elementwise", "tf32")
_EXPECTED_CLASSES = ("matmul", "attention", "convolution", "communication")


@dataclass(frozen=True)
class _Subject:
    """A capture, and the step to set its times against: the job's own if that is known."""

    capture: Capture
    step_ms: float
    busy_from: float = BUSY_SHARE

    @property
    def scale(self) -> float:
        """Work that took longer than a whole step does was slowed by the profiler, or by chance."""
        return min(self.step_ms / (self.capture.per_step(self.capture.busy_ms) or 1.0), 1.0)

    def cost(self, total_ms: float, lead: str = "") -> Cost:
        cost = Cost.of_step(self.capture.per_step(total_ms) * self.scale, self.step_ms)
        if self.capture.steps is None:
            share = total_ms / self.capture.duration_ms
            whole = f"the trace's {units.millis(self.capture.duration_ms)}"
            cost = Cost(
                f"{units.millis(total_ms)} of {whole} ({units.percent(share)})", None, share
            )
        return replace(cost, text=lead + cost.text)

    @property
    def is_busy(self) -> bool:
        """Otherwise the host sets the pace, and faster kernels would change little."""
        return self.capture.per_step(self.capture.work_ms) >= self.busy_from * self.step_ms


def slow_kernels(account: Account) -> Iterator[Finding]:
    return (finding for finding, is_hint in _judged(account) if not is_hint)


def kernel_hints(account: Account) -> list[Finding]:
    """What may be worth a try, but is true of many healthy runs too."""
    hints = [finding for finding, is_hint in _judged(account) if is_hint]
    return sorted(hints, key=lambda hint: hint.cost.share or 0.0, reverse=True)


def _judged(account: Account) -> Iterator[tuple[Finding, bool]]:
    """One finding for each cause, and whether it is only a hint."""
    subjects = _subjects(account)
    by_cause = defaultdict(list)
    for subject in subjects:
        for finding, is_hint in [*_of_known_causes(subject), *_of_dominant_operator(subject)]:
            by_cause[finding.cause].append((replace(finding, rank=subject.capture.rank), is_hint))
    for cause, alike in by_cause.items():
        alike.sort(key=lambda each: (not each[1], each[0].cost.share or 0.0))
        if cause != "exposed_communication":
            yield alike[-1]
        elif len(alike) == len(subjects):
            yield alike[0]  # on the other ranks, the rest is their wait for this one


def _subjects(account: Account) -> list[_Subject]:
    """Of a job, the latest capture of each rank counts."""
    if account.job is None:
        return list(map(_under_the_profiler, account.captures))
    profiles = {rank.number: profile for rank, profile in account.profiles.items()}
    latest = {capture.rank or 0: capture for capture in account.captures}
    subjects = []
    for rank, capture in latest.items():
        if capture.steps and (profile := profiles.get(rank)) and profile.step_ms:
            # In a short run, the host's steps are too fast by all that the GPU has yet to do.
            on_gpu_ms = min(profile.step.ms, capture.per_step(capture.busy_ms))
            subjects.append(_Subject(capture, max(profile.step_ms, on_gpu_ms)))
        else:
            subjects.append(_under_the_profiler(capture))
    return subjects


def _under_the_profiler(capture: Capture) -> _Subject:
    return _Subject(capture, capture.step_ms, busy_from=1 - _idle_share_of_profiling(capture))


def _idle_share_of_profiling(capture: Capture) -> float:
    """The most that the profiler alone may account for."""
    return IDLE_SHARE_WITH_MARKS if capture.lines_known == "exact" else IDLE_SHARE_WITH_STACKS


def _of_known_causes(subject: _Subject) -> Iterator[tuple[Finding, bool]]:
    for slow in subject.capture.slow_work:
        if not _is_large(slow, subject):
            continue
        words = wording_of(slow, subject.capture)
        taken = subject.cost(slow.ms)
        finding = Finding(
            "slow_kernels",
            words.title,
            [f"{words.work} {taken.text}.", *words.evidence],
            subject.cost(slow.saving_ms, words.cost_lead),
            words.advice,
            location=slow.operator.location,
            cause=slow.cause,
            figures=_figures(taken) | words.figures,
        )
        yield finding, slow.cause in _ONLY_HINTS or not subject.is_busy


def _is_large(slow: SlowWork, subject: _Subject) -> bool:
    capture = subject.capture
    if slow.cause == "exposed_communication":
        return capture.per_step(slow.ms) >= COMMUNICATION_SHARE * subject.step_ms
    if slow.cause == "unfused_elementwise":
        return slow.ms > FUSIBLE_SHARE * capture.work_ms
    return slow.saving_ms > SAVING_SHARE * capture.work_ms


def _figures(taken: Cost) -> dict[str, float | None]:
    return {"kernel_ms_per_step": taken.ms_per_step, "kernel_share": taken.share}


def _of_dominant_operator(subject: _Subject) -> Iterator[tuple[Finding, bool]]:
    """The dearest operator that is no product, and whose line has no known cause."""
    capture = subject.capture
    known = [s for s in capture.slow_work if s.cause not in _ONLY_HINTS and _is_large(s, subject)]
    explained = {slow.operator.location for slow in known if slow.cause != "exposed_communication"}
    others = [each for each in capture.operators if each.work_class not in _EXPECTED_CLASSES]
    others = [each for each in others if not _was_held_up_once(each, capture)]
    operator = next((each for each in others if each.location not in explained), None)
    if operator is None or operator.self_ms <= NOTABLE_SHARE * capture.work_ms:
        return
    share = operator.self_ms / capture.work_ms
    taken = subject.cost(operator.self_ms)
    finding = Finding(
        "slow_kernels",
        f"{operator.name}{at_place(operator)} takes {units.percent(share)} of the "
        f"{capture.device.upper()}'s working time",
        [f"{_calls_of(operator, capture)} {taken.text}."],
        subject.cost(operator.self_ms, "up to "),
        "See whether it can work on less data, run less often, or give way to a cheaper operator.",
        location=operator.location,
        figures=_figures(taken),
    )
    is_unusual = share >= DOMINANT_SHARE and operator.work_class != "elementwise"
    may_be_chance = (
        capture.device == "cpu" and capture.steps == 1 and capture.first_step is not None
    )
    yield finding, may_be_chance or not (is_unusual and subject.is_busy)


def _was_held_up_once(operator: Operator, capture: Capture) -> bool:
    """An operator of each step whose time is that of one call: its thread had lost the CPU."""
    is_of_each_step = operator.calls >= (capture.steps or 1) > 1
    is_one_call = (operator.longest_ms or 0.0) > _ONE_CALL_OF_ALL * operator.self_ms
    return capture.device == "cpu" and is_of_each_step and is_one_call


def _calls_of(operator: Operator, capture: Capture) -> str:
    calls = counted(max(capture.per_step(operator.calls), 1), "call")
    in_backward = " in backward" if operator.backward else ""
    return f"With {calls}{in_backward}{operator.inputs and ' on '}{operator.inputs}, it takes"


def idle_gpu(account: Account) -> Iterator[Finding]:
    """Only of a bare trace. A job's own steps tell this without the profiler's overhead."""
    subjects = [each for each in _subjects(account) if each.capture.device == "gpu"]
    if account.job or not subjects:
        return
    subject = max(subjects, key=lambda each: each.capture.idle_share)
    capture = subject.capture
    gap = _longest_gap(capture)
    limit = IDLE_SHARE if capture.lines_known == "none" else _idle_share_of_profiling(capture)
    if gap is None:
        return
    is_one_call = _is_a_stall(gap, capture)
    if not is_one_call and capture.idle_share < limit:
        return
    evidence = [
        f"The GPU is idle for {units.percent(capture.idle_share)} of the trace, most of all during "
        f"{gap.place}: {counted(gap.count, 'gap')} of up to {units.millis(gap.longest_ms)}."
    ]
    if gap.after_sync:
        evidence.append(
            f"Just before, {gap.after_sync} waited until the GPU had nothing left to do."
        )
    evidence.append("The profiler slows the host, so the gaps are shorter without it.")
    title = "The GPU waits for the host to launch its kernels"
    advice = 'Use a larger batch, or torch.compile(mode="reduce-overhead").'
    if is_one_call:
        title = f"The GPU is idle during {gap.place}"
        advice = "Move that work out of the step, or do it while the GPU has work queued."
    idle_ms = gap.ms if is_one_call else capture.idle_share * capture.duration_ms
    yield Finding(
        "gpu_idle",
        title,
        evidence,
        subject.cost(idle_ms, "up to "),
        f"{advice} `gpumond run` measures the idle time without the profiler.",
        rank=capture.rank,
        location=gap.location,
    )


def _longest_gap(capture: Capture) -> Gap | None:
    return next((gap for gap in capture.gaps if not gap.is_overhead), None)


def _is_a_stall(gap: Gap, capture: Capture) -> bool:
    """Many short gaps are the cost of launching. A single one may be the profiler's own start."""
    steps = capture.steps or 1
    if gap.longest_ms >= IDLE_SHARE * capture.duration_ms:
        return True
    if capture.steps and gap.longest_ms < LONG_GAP_SHARE * capture.step_ms:
        return False
    usual_ms = (gap.ms - gap.longest_ms) / (steps - 1) if steps > 1 else gap.ms
    return usual_ms >= ONE_CALL_SHARE * capture.step_ms


def verdict_without_findings(captures: Sequence[Capture]) -> str:
    """Of bare traces. A GPU that is often idle is not called healthy."""
    capture = max(captures, key=lambda each: each.idle_share)
    device, share = capture.device.upper(), units.percent(capture.idle_share)
    top = capture.operators[0]
    dearest = f"The most time goes to {top.name}{at_place(top)}."
    collectives_ms = sum(each.ms for each in capture.classes if each.name == "communication")
    if capture.device == "cpu" and collectives_ms > COMMUNICATION_SHARE * capture.duration_ms:
        return f"No slow kernels were found, but collectives take much of the time. {dearest}"
    if capture.idle_share < HEALTHY_IDLE_SHARE:
        return f"Healthy: nothing was found to slow the {device}'s work. {dearest}"
    idle = "the GPU is idle" if capture.device == "gpu" else "no operator runs"
    idle += f" {share} of the time"
    if gap := _longest_gap(capture):
        idle += f", most of all during {gap.place}"
    return f"No slow kernels were found, but under the profiler {idle}. {dearest}"


def captures_not_made(account: Account) -> Iterator[str]:
    """Lines for the report's list of what was not measured."""
    ranks = defaultdict(list)
    for rank in account.ranks:
        for problem in rank.capture_log.problems:
            ranks[problem].append(rank.number)
    for problem, numbers in ranks.items():
        whose = f" of rank {units.listed(numbers)}" if account.ranks[1:] else ""
        yield f"A capture{whose}: {problem}."


def not_in_captures(captures: Sequence[Capture]) -> list[str]:
    """Lines for the report's list of what was not measured."""
    notes = []
    if any(capture.device == "cpu" for capture in captures):
        notes.append("GPU time: the trace has no GPU activity, so its times are the CPU's.")
    if any(capture.lines_known == "none" for capture in captures):
        notes.append("Lines and modules: profile with with_stack=True.")
    if any(capture.lines_known == "function" for capture in captures):
        notes.append("Exact lines: torch's own stacks give the line on which a function begins.")
    if not all(capture.has_shapes or capture.has_graphs for capture in captures):
        notes.append("Shapes, dtypes and FLOP/s: profile with record_shapes=True.")
    if any(capture.has_graphs for capture in captures):
        notes.append("Operators, shapes and lines inside CUDA graphs: a replay shows only kernels.")
    if any(capture.steps is None for capture in captures):
        notes.append("Steps: the trace marks none. Call the profiler's step() after each.")
    return notes
