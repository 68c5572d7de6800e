"""The lines at which the host holds the GPU up, as the stack samples show them."""

from collections.abc import Iterator

from gpumond.model.printing import units
from gpumond.model.printing.text import counted
from gpumond.model.probes import Loader
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.lines.causes import IN_MODEL, Blocking
from gpumond.report.analyse.lines.idle import LineAccount, Spot
from gpumond.report.analyse.lines.savings import Saving
from gpumond.report.analyse.probe_log import busiest_line, callers_of, other_lines
from gpumond.report.analyse.ranks import Rank
from gpumond.report.findings.finding import Cost, Finding, with_lines

LAUNCH_SHARE = 0.15

_WAITS_FOR_OTHERS = ("threading.", "queue.", "concurrent.", "multiprocessing.", "selectors.")
_BLOCKING: dict[Blocking, tuple[str, str]] = {
    "sync": (
        "{} blocks until the GPU is done",
        "Keep the value on the GPU: sum or stack it there, and read it once every so many steps.",
    ),
    "blocking_copy": (
        "{} copies from the GPU, and blocks until that is done",
        "Copy less often. Or keep the copy on the GPU, or copy into a pinned buffer with "
        "non_blocking=True.",
    ),
    "pageable_copy": (
        "{} makes a blocking copy",
        "Keep the tensor on the GPU, or copy it less often. Else copy from or to pinned memory, "
        "with non_blocking=True.",
    ),
    "empty_cache": (
        "{} waits for the GPU, and frees memory that the next step allocates again",
        "Take it out of the loop: it gives the job no more memory. Against fragmentation, set "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    ),
}


@with_lines
def blocking_lines(account: Account, rank: Rank, lines: LineAccount) -> Iterator[Finding]:
    savings = account.savings_of(rank, lines)
    for saving in savings.blocked:
        spot = saving.spot
        if saving.ms >= savings.least_ms and spot.blocking:
            title, advice = _BLOCKING[spot.blocking]
            yield Finding(
                "host_sync",
                title.format(_subject(spot)),
                list(_evidence(saving, lines)),
                Cost.of_step(saving.ms, lines.step_ms),
                _fitted(spot, rank.probes.loader) or advice,
                region=lines.region_of(spot),
                location=spot.location,
                cause=spot.blocking,
                figures={"data_wait_ms": saving.data_ms},
            )


def _fitted(spot: Spot, loader: Loader | None) -> str | None:
    """Advice for the cases in which the usual one is already followed, or cannot be."""
    usual = spot.usual
    if "grad_scaler" in usual.innermost:
        return "GradScaler reads its check back. Use bf16, which needs none, or fused=True."
    if usual.innermost.startswith("transformers.trainer") and usual.call == "bool":
        return (
            "The Trainer checks each loss for NaN. Set logging_nan_inf_filter=False. Its copy of "
            "each batch then blocks instead, unless accelerator_config has non_blocking=True."
        )
    if usual.innermost == "accelerate.utils.operations.send_to_device":
        return (
            "Accelerate copies each batch. Pin the DataLoader's memory if it is not, and set "
            "non_blocking=True in the Trainer's accelerator_config or in DataLoaderConfiguration."
        )
    if usual.innermost.startswith("torch.distributions"):
        return "The distribution checks its arguments. Give it validate_args=False."
    library = usual.innermost.partition(".")[0]
    if spot.blocking == "sync" and usual.activity == "forward" and library not in ("", "torch"):
        return (
            f"The sync is inside {library}. See which argument or setting makes "
            f"{usual.innermost} wait for the GPU, or call it less often."
        )
    if usual.call in ("synchronize", "_cuda_synchronize"):
        return "Take it out. The results are the same without, and CUDA events can do the timing."
    if usual.call == "__getitem__":
        return "Indexing by a mask needs its count on the host. Use torch.where or masked_fill."
    if spot.blocking == "pageable_copy" and usual.call in ("to", "cuda") and loader:
        if not loader.pin_memory:
            return (
                "The DataLoader's pin_memory is False. If this is its batch, set that to True, and "
                "copy with non_blocking=True. Keep any other tensor on the GPU."
            )
        return (
            "The DataLoader's pin_memory is True already. Copy with non_blocking=True, and change "
            "a batch only after the copy: a new tensor is no longer pinned."
        )
    return None


@with_lines
def host_work(account: Account, rank: Rank, lines: LineAccount) -> Iterator[Finding]:
    savings = account.savings_of(rank, lines)
    sync = max(lines.blocked, key=lambda spot: spot.hidden_ms, default=None)
    for saving in savings.host:
        spot = saving.spot
        title = f"The GPU waits for {_subject(spot, capital=False)}"
        advice = (
            "Make that work cheaper or rarer, or move it to the DataLoader's workers or a thread."
        )
        if spot.usual.innermost.startswith(_WAITS_FOR_OTHERS):
            advice = (
                "It waits for another thread or process. Make that faster, or run more of them."
            )
        if not lines.on_gpu:
            title = f"{_subject(spot)} holds the training up"
        elif spot.usual.activity in IN_MODEL:
            advice = "If it loops in Python over small tensors, make that one call, or compile it."
        elif sync and sync.hidden_ms >= spot.idle_ms / 2:
            advice += f" The GPU would hide it, but for {_subject(sync, capital=False)}."
        yield Finding(
            "launch_bound",
            title,
            list(_evidence(saving, lines)),
            Cost.of_step(saving.ms, lines.step_ms),
            advice,
            region=lines.region_of(spot),
            location=spot.location,
        )


@with_lines
def unfused_optimizer(account: Account, rank: Rank, lines: LineAccount) -> Iterator[Finding]:
    savings, optimizer = (
        account.savings_of(rank, lines),
        rank.probes.setup and rank.probes.setup.optimizer,
    )
    if not (optimizer and savings.optimizer and savings.optimizer.ms >= savings.least_ms):
        return
    spot, tensors = savings.optimizer.spot, counted(optimizer.tensors, "tensor")
    how = f"loops over its {tensors}" if optimizer.update == "loop" else "is not fused"
    yield Finding(
        "launch_bound",
        f"{optimizer.name} {how}",
        list(_evidence(savings.optimizer, lines)),
        Cost.of_step(savings.optimizer.ms, lines.step_ms),
        "fused is not set. Give the optimizer fused=True."
        if optimizer.can_fuse
        else "foreach is False. Give the optimizer foreach=True.",
        region=lines.region_of(spot),
        location=spot.location,
        cause="unfused_optimizer",
    )


@with_lines
def spread_idling(account: Account, rank: Rank, lines: LineAccount) -> Iterator[Finding]:
    """What no single line holds, so that the account is closed."""
    savings = account.savings_of(rank, lines)
    if savings.spread_ms < (LAUNCH_SHARE if lines.on_gpu else 2 * LAUNCH_SHARE) * lines.step_ms:
        return
    named = {saving.spot for saving in savings.host}
    small = lines.spot(stack for spot in lines.host if spot not in named for stack in spot.stacks)
    in_model = sum(spot.idle_ms for spot in lines.host if spot.usual.activity in IN_MODEL)
    is_launching = lines.launching.idle_ms + in_model >= savings.spread_ms / 2 and lines.on_gpu
    forward = {
        s: t for s, t in lines.stacks.items() if s.activity == "forward" and lines.is_idle(s)
    }
    evidence = [f"No one line holds this. {_sampled(lines.whole, lines)}"]
    if (busy := account.busy_share(rank)) is not None:
        evidence.append(f"Kernels run {busy:.0%} of the time.")
    yield Finding(
        "launch_bound",
        "The GPU waits for the host to launch its kernels"
        if is_launching
        else "Work on the host, over many lines, holds the training up",
        evidence,
        Cost.of_step(savings.spread_ms, lines.step_ms),
        _launch_advice(rank) if is_launching else "Move what need not be in each step out of it.",
        region=lines.region_of(
            lines.launching if is_launching and lines.launching.stacks else lines.whole
        ),
        location=busiest_line(forward) if is_launching else small.location,
    )


def _launch_advice(rank: Rank) -> str:
    loader = rank.probes.loader
    batch = f" than {loader.batch_size}" if loader and loader.batch_size else ""
    graphs = 'torch.compile(mode="reduce-overhead") or CUDA graphs'
    if rank.probes.compiles:
        graphs = "CUDA graphs around as much of the compiled step as they can hold"
    return f"Use a larger batch{batch}, or {graphs}."


def _subject(spot: Spot, *, capital: bool = True) -> str:
    """Such as "item() at train.py:41"."""
    usual = spot.usual
    what = spot.call or ("The code" if capital else "the code")
    return f"{what} at {spot.location}" if spot.location else usual.innermost or what


def _evidence(saving: Saving, lines: LineAccount) -> Iterator[str]:
    spot, usual = saving.spot, saving.spot.usual
    if not lines.on_gpu:
        yield f"It takes {units.millis(spot.ms)} a step, outside forward, backward and optimizer."
    else:
        idle = units.millis(spot.idle_ms)
        yield f"The host spends {units.millis(spot.ms)} a step there, {idle} with the GPU idle."
    if saving.data_ms >= saving.ms / 10:
        yield f"The GPU then sits idle for {units.millis(saving.data_ms)} while a batch loads."
    if (later_ms := saving.later_ms - saving.data_ms) >= saving.ms / 10:
        yield f"The GPU then idles for {units.millis(later_ms)}, until the host is ahead again."
    if others := other_lines(spot.stacks):
        yield f"That includes the time at {units.listed(others, 3)}."
    if callers := callers_of(spot.location, spot.stacks):
        yield f"It is called from {callers[0]}."
    if usual.innermost != usual.library:
        yield f"Beneath it runs {usual.innermost}."
    yield _sampled(spot, lines)


def _sampled(spot: Spot, lines: LineAccount) -> str:
    of = "" if spot is lines.whole else f"{spot.samples:,} of "
    return f"(From {of}{counted(lines.whole.samples, 'stack sample')}.)"
