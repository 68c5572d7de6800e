"""A Status on the terminal. All that others wrote goes in as Text, which takes no markup."""

import contextlib
import time
from collections.abc import Callable, Sequence

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from gpumond.model.samples import SOURCE_TITLES, Incident, Process
from gpumond.model.status import GpuStatus, Status
from gpumond.model.text import printable
from gpumond.model.units import MISSING, clock, duration, exact_seconds, whole

_REFRESH_S = 1.0
_BARS, _PLAIN_BARS = "▁▂▃▄▅▆▇█", "_.:-=+*#"
_INCIDENTS_SHOWN = 8
_UNLIMITED_WIDTH = 1000


def make_console() -> Console:
    """In a pipe nothing is folded, so that grep finds whole lines."""
    console = Console()
    return console if console.is_terminal else Console(width=_UNLIMITED_WIDTH)


def show(status: Status, as_json: bool) -> None:
    if as_json:
        click.echo(status.to_public_json(indent=2))
    else:
        make_console().print(render(status))


def watch(read: Callable[[], Status], as_json: bool) -> None:
    console = make_console()
    bars = _BARS if console.encoding.startswith("utf") else _PLAIN_BARS
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        display: Callable[[RenderableType], None] = console.print
        if console.is_terminal and not as_json:
            display = stack.enter_context(Live(console=console, refresh_per_second=2)).update
        while True:
            if as_json:
                click.echo(read().to_public_json())
            else:
                display(render(read(), bars))
            time.sleep(_REFRESH_S)


def render(status: Status, bars: str | None = None) -> Group:
    """With `bars`, the characters to draw histories in, from low to high."""
    parts: list[RenderableType] = [_plain(_heading(status), "bold")]
    if status.gpus:
        parts += ["", _gpu_table(status.gpus)]
    if bars and status.gpus:
        parts += ["", _history_table(status.gpus, bars)]
    if any(gpu.processes for gpu in status.gpus):
        parts += ["", _process_table(status.gpus)]
    if status.faults:
        parts += ["", Text("Now", "bold"), *(_plain(fault, "red") for fault in status.faults)]
    if status.alerts:
        parts += ["", Text("Firing", "bold"), *(_dated(alert, "red") for alert in status.alerts)]
    if past := [incident for incident in status.incidents if incident not in status.alerts]:
        parts += ["", Text("Incidents", "bold"), *map(_dated, past[-_INCIDENTS_SHOWN:])]
    return Group(*parts)


def _dated(incident: Incident, style: str = "") -> Text:
    repeats = f" ({incident.count} times)" if incident.count > 1 else ""
    return _plain(f"{clock(incident.wall_time)}  {incident.message}{repeats}", style)


def _heading(status: Status) -> str:
    through = f" through {SOURCE_TITLES.get(status.source)}" if status.source else ""
    if status.daemon is None:
        return f"{status.host}: a direct reading{through}, not a daemon's"
    daemon = status.daemon
    heading = (
        f"{status.host}: daemon {daemon.pid}, every {exact_seconds(daemon.interval_s)}{through}"
    )
    if status.gpus:
        age_s = time.time() - max(gpu.wall_time for gpu in status.gpus)
        heading += f", sampled {duration(age_s, rough=True)} ago"
    return heading


def _table(*headings: str, right: Sequence[str] = ()) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1))
    for heading in headings:
        if heading in right:
            table.add_column(heading, justify="right", no_wrap=True)
        else:
            table.add_column(heading, overflow="fold")
    return table


def _gpu_table(gpus: Sequence[GpuStatus]) -> Table:
    figures = ("Util", "SM", "Memory MiB", "Power W", "Temp")
    table = _table("GPU", "Name", *figures, "State", right=("GPU", *figures))
    for gpu in gpus:
        values = gpu.values
        table.add_row(
            str(gpu.gpu.index),
            _plain((gpu.gpu.name or MISSING).removeprefix("NVIDIA ")),
            whole(values.get("utilization"), "%"),
            whole(values.get("utilization/sm"), "%"),
            _of(values.get("memory_used"), values.get("memory/total_mib")),
            _of(values.get("power/watts"), values.get("power/limit_watts")),
            whole(values.get("temperature/celsius"), " C"),
            _state(gpu),
        )
    return table


def _state(gpu: GpuStatus) -> Text:
    if not gpu.up:
        return Text("down", "bold red")
    for cause, word in (("thermal", "too hot"), ("hardware", "braked")):
        if gpu.values.get(f"throttled/{cause}_percent"):
            return Text(word, "yellow")
    if gpu.gpu.mig:
        return Text("MIG")
    return Text("free", "green") if gpu.free else Text("in use")


def _history_table(gpus: Sequence[GpuStatus], bars: str) -> Table:
    table = _table("GPU", "Utilization".ljust(30), "Memory", right=("GPU",))
    for gpu in gpus:
        table.add_row(
            str(gpu.gpu.index),
            _sparkline(gpu.history["utilization"], 100, bars),
            _sparkline(gpu.history["memory_used"], gpu.values.get("memory/total_mib"), bars),
        )
    return table


def _sparkline(history: Sequence[float | None], full: float | None, bars: str) -> Text:
    top = full or max(filter(None, history), default=1)
    levels = (None if v is None else round(min(v / top, 1) * (len(bars) - 1)) for v in history)
    return Text("".join(" " if level is None else bars[level] for level in levels), "cyan")


def _process_table(gpus: Sequence[GpuStatus]) -> Table:
    figures = ("Memory MiB", "Util", "Idle for")
    table = _table("GPU", "PID", "User", "Program", *figures, "In", right=("GPU", "PID", *figures))
    for gpu in gpus:
        for process in gpu.processes or ():
            table.add_row(
                str(gpu.gpu.index),
                str(process.pid),
                _plain(process.owner.user or "unknown"),
                _plain(process.owner.program or "unknown"),
                whole(process.memory_mib),
                whole(process.utilization, "%"),
                _idle(process),
                _plain(", ".join(process.owner.places)),
            )
    return table


def _idle(process: Process) -> str:
    if process.idle_s is None:
        return MISSING
    return duration(process.idle_s, rough=True) if process.idle_s else "busy"


def _of(value: float | None, limit: float | None) -> str:
    return whole(value) if limit is None else f"{whole(value)}/{whole(limit)}"


def _plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
