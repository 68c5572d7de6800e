"""Settings that slow every step: debug switches, fp32, and compiling again and again."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from gpumond.model.locations import Location
from gpumond.model.printing import units
from gpumond.model.printing.text import counted
from gpumond.model.probes import Setup, Stacks, add_time
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.lines.causes import TRACEBACKS
from gpumond.report.analyse.lines.idle import LINE_SHARE, LineAccount
from gpumond.report.analyse.probe_log import busiest_line
from gpumond.report.analyse.ranks import Rank
from gpumond.report.analyse.steps.profile import StepProfile
from gpumond.report.analyse.wall_time import wall_time
from gpumond.report.findings.finding import Cost, Finding, per_rank, with_lines

_TENSOR_CORES_FROM, _BF16_FROM = 7, 8
_MOSTLY = 0.5
_UNUSED_TENSOR_SHARE = 0.08  # of the SMs' activity
_FP32_SAVING = 0.75  # of the GPU's time; models of large products reach that, and others less
_RECOMPILES = 3  # automatic dynamic shapes take one, and an evaluation another


@with_lines
def debug_switches(account: Account, rank: Rank, lines: LineAccount) -> Iterator[Finding]:
    """They slow all of the model, so its idle time is theirs."""
    if (setup := rank.probes.setup) is None:
        return
    savings = account.savings_of(rank, lines)
    cost_ms = savings.spread_ms + (savings.optimizer.ms if savings.optimizer else 0.0)
    cost_ms += sum(saving.later_ms - saving.data_ms for saving in [*savings.blocked, *savings.host])
    if setup.anomaly_detection:
        tracing = lines.spot(s for s in lines.stacks if s.innermost.startswith(TRACEBACKS))
        cost_ms = cost_ms if lines.on_gpu else tracing.ms
        title, cause, pattern = (
            "Anomaly detection is on",
            "anomaly_detection",
            r"detect_anomaly *[(=](?! *False)",
        )
        evidence = "It takes a stack trace at each operator, and checks each gradient for NaN."
        advice = "Take out torch.autograd.set_detect_anomaly(True), or detect_anomaly=True."
    elif setup.launch_blocking and lines.on_gpu:
        title, cause, pattern = "CUDA_LAUNCH_BLOCKING is 1", "launch_blocking", "CUDA_LAUNCH_BLOCK"
        evidence = "The host waits for each kernel to end before it prepares the next."
        advice = "Unset CUDA_LAUNCH_BLOCKING. It is for finding the line of a CUDA error."
    else:
        return
    if cost_ms >= LINE_SHARE * lines.step_ms:
        cost = Cost.of_step(cost_ms, lines.step_ms)
        if cause == "anomaly_detection":  # its checks are kernels, which count as work
            cost = replace(cost, text=f"at least {cost.text}")
        location = next(iter(rank.probes.sources.find(pattern)), None)
        yield Finding(
            "launch_bound", title, [evidence], cost, advice, location=location, cause=cause
        )


@per_rank
def fp32(account: Account, rank: Rank, profile: StepProfile) -> Finding | None:
    if account.captures:  # their kernels tell
        return None
    setup, busy = rank.probes.setup, account.working_share(rank)
    if setup is None or not _is_set_to_fp32(setup) or (busy or 0.0) < _MOSTLY:
        return None
    autocast = "autocast is off" if setup.autocast else "no autocast was seen"
    evidence = [f"The weights are float32, {autocast}, and matrix products may not use TF32."]
    samples = [gpu.training for gpu in account.gpus_of(rank)]
    tensor = samples[0].mean("utilization/tensor") if samples else None
    sm = samples[0].mean("utilization/sm") if samples else None
    if tensor is not None and sm:
        if tensor > _UNUSED_TENSOR_SHARE * sm:
            return None
        evidence.append(f"The tensor cores work {tensor:.1f}% of the time, and the SMs {sm:.0f}%.")
    elif setup.autocast is None or (setup.convolution_share or 0.0) > _MOSTLY:
        return None  # convolutions have TF32 by default
    advice = "Run the forward pass under torch.autocast, in float16 and with a GradScaler."
    if (setup.capability or 0) >= _BF16_FROM:
        advice = (
            'Run the forward pass under torch.autocast("cuda", torch.bfloat16). To keep float32, '
            'call torch.set_float32_matmul_precision("high"), which is now "highest".'
        )
    return Finding(
        "slow_kernels",
        "The model computes in fp32, without the tensor cores",
        evidence,
        Cost.of_step(_FP32_SAVING * (busy or 0.0) * profile.step_ms, profile.step_ms).as_estimate(),
        advice,
        location=_call_of_the_model(rank.steps.stacks),
        cause="fp32",
    )


def _call_of_the_model(stacks: Stacks) -> Location | None:
    """The user's line around the outermost `forward`, which autocast would enclose."""
    calls: Stacks = {}
    for stack, time in stacks.items():
        if stack.activity == "forward":
            around = itertools.takewhile(
                lambda line: line.function != "forward", reversed(stack.own)
            )
            add_time(calls, stack._replace(own=tuple(around)[-1:]), time)
    return busiest_line(calls)


def _is_set_to_fp32(setup: Setup) -> bool:
    parameters = setup.parameters or {}
    return (
        (setup.capability or 0) >= _TENSOR_CORES_FROM
        and parameters.get("float32", 0) > _MOSTLY * sum(parameters.values())
        and setup.autocast in ("off", None)
        and not setup.tf32
    )


@per_rank
def recompiles(account: Account, rank: Rank, profile: StepProfile) -> Finding | None:
    again = [each for each in rank.probes.compiles if each.is_recompile]
    functions = Counter(
        function for function, _ in {(c.function, c.step) for c in again} if function
    )
    wall = wall_time(rank)
    lost_s = sum(each.ms for each in again) / 1e3
    running_s = wall.training_s + wall.phases_s.get("compile", 0.0)
    if max(functions.values(), default=0) < _RECOMPILES or lost_s < LINE_SHARE * running_s:
        return None
    function = max(sorted(functions, key=str), key=functions.__getitem__)
    own = [each for each in again if each.function == function]
    steps = sorted({each.step for each in own if each.step is not None})
    evidence = [f"It was compiled again at about steps {units.listed(steps)}."]
    reason = next(iter(Counter(filter(None, (each.reason for each in own))).most_common(1)), ("",))[
        0
    ]
    advice = "Run with TORCH_LOGS=recompiles to see what changes."
    if reason:
        evidence.append(f"The commonest reason: {reason}.")
    if "size" in reason or "shape" in reason:
        advice = (
            "Pad the inputs to a few fixed sizes, or mark the dimension with "
            "torch._dynamo.mark_dynamic. Do not compile with dynamic=False."
        )
    elif "Python value" in reason:
        advice = f"Pass the value as a tensor, or keep it out of the compiled code. {advice}"
    share = min(lost_s / running_s, 1.0)
    return Finding(
        "stall",
        f"torch.compile compiles {function.function}() again, {counted(len(own), 'time')}",
        [*evidence, f"The function begins at {function}."],
        Cost(
            f"{units.duration(lost_s)} of {units.duration(running_s)} ({units.percent(share)})",
            share=share,
        ),
        advice,
        location=busiest_line(rank.probes.compiled_at) or function,
        cause="recompile",
        figures={"pauses": len(own), "pause_ms": lost_s * 1e3 / len(own)},
    )
