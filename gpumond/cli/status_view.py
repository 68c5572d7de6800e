"""Printing a Status. Other people's text, such as process names, is never taken as markup."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from gpumond.model.errors import GpumondError
from gpumond.model.health.job_status import JobStatus
from gpumond.model.printing.tables import Cell, table_lines
from gpumond.model.printing.text import counted, printable
from gpumond.model.printing.units import MISSING, dated, duration, exact_seconds, number, whole
from gpumond.model.samples import SOURCE_TITLES, Gpu, Incident, Process
from gpumond.model.status import GpuStatus, Status

_REFRESH_S = 1.0
_BARS, _PLAIN_BARS = "▁▂▃▄▅▆▇█", "_.:-=+*#"
_INCIDENTS_SHOWN = 8
_UNLIMITED_WIDTH = 1000
_JOB_STYLES = {"hung": "bold red", "waiting": "yellow", "silent": "yellow"}

_StatusRow = Sequence[str | Cell]


def _console() -> Console:
    """In a pipe nothing is wrapped, so that grep finds whole lines."""
    console = Console()
    return console if console.is_terminal else Console(width=_UNLIMITED_WIDTH)


def show(status: Status, as_json: bool) -> None:
    if not (status.daemon or status.gpus or status.jobs):
        raise GpumondError(" ".join([*status.faults, "No job is running."]))
    if as_json:
        click.echo(status.to_public_json(indent=2))
    else:
        console = _console()
        console.print(render(status, width=console.width))


def watch(read: Callable[[], Status], as_json: bool) -> None:
    console = _console()
    bars = _BARS if console.encoding.startswith("utf") else _PLAIN_BARS
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        display: Callable[[RenderableType], None] = console.print
        if console.is_terminal and not as_json:
            display = stack.enter_context(Live(console=console, refresh_per_second=2)).update
        while True:
            if as_json:
                click.echo(read().to_public_json())
            else:
                display(render(read(), bars, console.width))
            time.sleep(_REFRESH_S)


def render(status: Status, bars: str | None = None, width: int | None = None) -> Group:
    """With `bars`, the characters of a sparkline from low to high, it shows histories too."""
    parts: list[RenderableType] = [_plain(_heading(status), "bold")]
    labels = [0] if any(gpu.gpu.instance for gpu in status.gpus) else []  # words, not numbers
    if status.gpus:
        parts.append(_table(_gpu_rows(status.gpus), left=(*labels, 1, 7), width=width))
    if bars and status.gpus:
        parts.append(_table(_history_rows(status.gpus, bars), left=(*labels, 1, 2), width=width))
    if any(gpu.processes for gpu in status.gpus):
        parts.append(_table(_process_rows(status.gpus), left=(*labels, 2, 3, 7), width=width))
    if status.jobs:
        parts.append(_table(_job_rows(status.jobs), left=(0, 1, 6, 8), width=width))
    if noted := [job for job in status.jobs if job.note]:
        parts += ["", *(_plain(f"{j.name}: {j.note}", _JOB_STYLES.get(j.state, "")) for j in noted)]
    if status.faults:
        parts += ["", Text("Now", "bold"), *(_plain(fault, "red") for fault in status.faults)]
    if status.alerts:
        parts += ["", Text("Firing", "bold"), *(_dated(alert, "red") for alert in status.alerts)]
    if past := [incident for incident in status.incidents if incident not in status.alerts]:
        parts += ["", Text("Incidents", "bold"), *map(_dated, past[-_INCIDENTS_SHOWN:])]
    return Group(*parts)


def _dated(incident: Incident, style: str = "") -> Text:
    return _plain(dated(incident.wall_time, incident.message, incident.count), style)


def _heading(status: Status) -> str:
    through = f" through {SOURCE_TITLES.get(status.source)}" if status.source else ""
    if status.daemon is None and not status.gpus:
        return f"{status.host}: {counted(len(status.jobs), 'running job')}, and no GPU"
    if status.daemon is None:
        return f"{status.host}: a direct reading{through}, not a daemon's"
    interval = exact_seconds(status.daemon.interval_s)
    heading = f"{status.host}: daemon {status.daemon.pid}, every {interval}{through}"
    if status.gpus:
        age_s = time.time() - max(gpu.wall_time for gpu in status.gpus)
        heading += f", sampled {duration(age_s, rough=True)} ago"
    return heading


def _table(rows: Iterator[_StatusRow], left: Sequence[int], width: int | None) -> Text:
    heading = [Cell(str(title), "bold") for title in next(rows)]
    lines = ["", *table_lines([heading, *rows], left, width)]
    return Text.from_ansi("\n".join(lines), no_wrap=True, overflow="ellipsis")


def _gpu_rows(gpus: Sequence[GpuStatus]) -> Iterator[_StatusRow]:
    yield "GPU", "Name", "Util", "SM", "Memory MiB", "Power W", "Temp", "State"
    for gpu in gpus:
        values = gpu.values
        yield (
            gpu.gpu.label,
            _name(gpu.gpu),
            whole(values.get("utilization"), "%"),
            whole(values.get("utilization/sm"), "%"),
            _out_of(values.get("memory_used"), values.get("memory/total_mib")),
            _out_of(values.get("power/watts"), values.get("power/limit_watts")),
            whole(values.get("temperature/celsius"), " C"),
            _state(gpu),
        )


def _name(gpu: Gpu) -> str:
    if gpu.instance:
        return gpu.instance.profile
    return (gpu.name or MISSING).removeprefix("NVIDIA ")


def _state(gpu: GpuStatus) -> Cell:
    if not gpu.up:
        return Cell("down", "bold red")
    for cause, word in (("thermal", "too hot"), ("hardware", "braked")):
        if gpu.values.get(f"throttled/{cause}_percent"):
            return Cell(word, "yellow")
    if gpu.gpu.mig and not gpu.gpu.instance:
        return Cell("MIG")
    return Cell("free", "green") if gpu.free else Cell("in use")


def _history_rows(gpus: Sequence[GpuStatus], bars: str) -> Iterator[_StatusRow]:
    yield "GPU", "Utilization".ljust(30), "Memory"
    for gpu in gpus:
        memory = _sparkline(gpu.history["memory_used"], gpu.values.get("memory/total_mib"), bars)
        yield gpu.gpu.label, _sparkline(gpu.history["utilization"], 100, bars), memory


def _sparkline(history: Sequence[float | None], full: float | None, bars: str) -> Cell:
    top = full or max(filter(None, history), default=1)
    levels = (None if v is None else round(min(v / top, 1) * (len(bars) - 1)) for v in history)
    return Cell("".join(" " if level is None else bars[level] for level in levels), "cyan")


def _process_rows(gpus: Sequence[GpuStatus]) -> Iterator[_StatusRow]:
    yield "GPU", "PID", "User", "Program", "Memory MiB", "Util", "Idle for", "In"
    on_instances = {
        (gpu.gpu.index, process.pid)
        for gpu in gpus
        if gpu.gpu.instance
        for process in gpu.processes or ()
    }
    for gpu in gpus:
        for process in gpu.processes or ():
            if not gpu.gpu.instance and (gpu.gpu.index, process.pid) in on_instances:
                continue
            yield (
                gpu.gpu.label,
                str(process.pid),
                process.owner.user or "unknown",
                process.owner.program or "unknown",
                whole(process.memory_mib),
                whole(process.utilization, "%"),
                _idle(process),
                ", ".join(process.owner.places),
            )


def _idle(process: Process) -> str:
    if process.idle_s is None:
        return MISSING
    return duration(process.idle_s, rough=True) if process.idle_s else "busy"


def _job_rows(jobs: Sequence[JobStatus]) -> Iterator[_StatusRow]:
    yield "Job", "User", "Ranks", "Step", "Step ms", "Data ms", "Per second", "Quiet", "State"
    for job in jobs:
        state: str = job.state
        if job.rank is not None:
            lags = " lags" if job.state == "running" else ""
            state += f": rank {job.rank}{lags}"
        yield (
            job.name,
            job.user,
            _out_of(len(job.ranks), job.world_size if job.world_size > len(job.ranks) else None),
            MISSING if job.step is None else f"{job.step:,}",
            number(job.step_ms),
            number(job.data_ms),
            ", ".join(f"{number(rate)} {name}" for name, rate in job.per_second.items()) or MISSING,
            duration(job.quiet_s, rough=True),
            Cell(state, _JOB_STYLES.get(job.state, "")),
        )


def _out_of(value: float | None, limit: float | None) -> str:
    return whole(value) if limit is None else f"{whole(value)}/{whole(limit)}"


def _plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
