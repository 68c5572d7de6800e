"""The commands: each parses, calls and prints."""

import io
import os
import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any, TypeVar

import click

from gpumond.model.captures import CAPTURE_VARIABLE, DEFAULT_STEPS
from gpumond.model.errors import GpumondError, SettingError
from gpumond.model.printing.text import printable
from gpumond.model.version import __version__

Command = TypeVar("Command", bound=Callable[..., None])


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Our errors become one line, with status 2 for a bad setting and 1 for the rest."""
        if isinstance(sys.stdout, io.TextIOWrapper):  # as stderr does, with what the locale lacks
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except GpumondError as error:
            failure = click.ClickException(printable(str(error)))
            failure.exit_code = 2 if isinstance(error, SettingError) else 1  # type: ignore[misc]
            raise failure from None


logdir_option = click.option("--logdir", metavar="DIR", help="The log directory. [default: runs/]")
config_option = click.option("--config", metavar="FILE", help="A TOML file of settings.")


def _ask_for_capture(context: click.Context, option: click.Parameter, is_given: bool) -> None:
    if is_given:
        os.environ[CAPTURE_VARIABLE] = "1"


capture_option = click.option(
    "--capture",
    is_flag=True,
    expose_value=False,
    callback=_ask_for_capture,
    help="Record a few steps through torch.profiler, and examine their kernels.",
)


def _switch(name: str, help_text: str) -> Callable[[Command], Command]:
    return click.option(f"--{name}/--no-{name}", default=None, help=help_text)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="gpumond")
def main() -> None:
    """Watch NVIDIA GPUs, log them for TensorBoard, and say why a run is slow."""


@main.command()
@click.option("--gpus", metavar="LIST", help="0,1 or 0-3, or UUIDs, of MIG too. [default: all]")
@click.option("--interval", metavar="TIME", help="5, 0.5, 500ms or 1m. [default: 5]")
@logdir_option
@click.option("--source", metavar="auto|nvml|smi", help="[default: auto: NVML, else nvidia-smi]")
@_switch("gpm", "Use the performance counters of Hopper and later. [default: gpm]")
@click.option("--duration", metavar="TIME", help="Stop after this long.")
@_switch("console", "Print each sample too.")
@_switch("detach", "Go into the background once sampling works.")
@_switch("wait", "Wait for the driver if there is none yet.")
@click.option("--keep", metavar="AGE", help="Delete the daemon's logs older than this, as in 90d.")
@click.option("--max-size", metavar="SIZE", help="Delete its oldest beyond this, as in 10GB.")
@_switch("share-jobs", "Let every user's training runs write under jobs/.")
@click.option("--prometheus", metavar="[HOST:]PORT", help="Serve /metrics; on loopback by default.")
@_switch("dcgm-names", "Serve it under dcgm-exporter's names too.")
@config_option
def start(config: str | None, **flags: object) -> None:
    """Sample GPUs until stopped.

    Each option can also be set by a variable, as in GPUMOND_MAX_SIZE, or in the --config file.
    Alerts and their webhook (GPUMOND_WEBHOOK) are set only in those two ways.
    """
    from gpumond.daemon.service import Service
    from gpumond.daemon.settings import load_settings

    Service(load_settings(flags, config)).run()


@main.command()
@logdir_option
@config_option
def stop(logdir: str | None, config: str | None) -> None:
    """Stop the daemon of a log directory."""
    from gpumond.daemon.control import stop_daemon
    from gpumond.daemon.settings import load_logdir

    click.echo(f"Stopped PID {stop_daemon(load_logdir(logdir, config))}.")


@main.command()
@logdir_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, a line each time.")
@click.option("--watch", is_flag=True, help="Keep it live until Ctrl-C.")
@click.option("--free", is_flag=True, help="Print the unused GPUs, for CUDA_VISIBLE_DEVICES.")
@config_option
def status(logdir: str | None, as_json: bool, watch: bool, free: bool, config: str | None) -> None:
    """Show the GPUs, their processes and incidents, and the running jobs.

    The figures come from the running daemon or, with none, from a direct reading.
    """
    from gpumond.cli import status_view
    from gpumond.daemon.settings import load_logdir
    from gpumond.workflows.status import StatusReader

    if free and (as_json or watch):
        raise SettingError("--free goes with neither --json nor --watch.")
    with closing(StatusReader(load_logdir(logdir, config))) as reader:
        if free:
            click.echo(",".join(reader.free_gpus()))
        elif watch:
            status_view.watch(reader.read, as_json)
        else:
            status_view.show(reader.read(), as_json)


@main.command()
@logdir_option
@click.option("--run", metavar="JOB", help="A job's name, or a part of it.")
@click.option("--steps", metavar="N", type=int, default=DEFAULT_STEPS, show_default=True)
def capture(logdir: str | None, run: str | None, steps: int) -> None:
    """Record a few steps of a running job, and say where their time goes.

    The job has to be your own. It pauses for a moment, and goes on.
    """
    from gpumond.logs.layout import DEFAULT_LOGDIR, matching_logdirs
    from gpumond.report.build import Request, build_report
    from gpumond.report.views import sections, terminal
    from gpumond.report.views.progress import ReadProgress
    from gpumond.workflows.capture import capture_job

    def say(line: str) -> None:
        click.echo(printable(line), err=True)

    directories = matching_logdirs(logdir or os.environ.get("GPUMOND_LOGDIR") or DEFAULT_LOGDIR)
    job = capture_job(directories, run, steps, say)
    with ReadProgress() as progress:
        report, _ = build_report(Request(directories, run=job), progress)
    terminal.show(sections.report_document(report), sys.stdout)


@main.command()
@logdir_option
@click.option("--interval", metavar="TIME", help="Show the methods used at this interval.")
@config_option
def doctor(config: str | None, **flags: object) -> None:
    """Say what works on this machine, what does not, and the fix."""
    from gpumond.cli.doctor_view import show
    from gpumond.daemon.settings import load_settings
    from gpumond.workflows.doctor import Outcome, run_checks

    checks = run_checks(load_settings(flags, config))
    show(checks)
    if any(check.outcome is Outcome.BROKEN for check in checks):
        raise SystemExit(1)


@main.command()
@click.option("--older-than", metavar="AGE", required=True, help="Since its last write, as in 90d.")
@click.option("--dry-run", is_flag=True, help="Only list what would be removed.")
@click.option("--unfinished", is_flag=True, help="Also other hosts' jobs that never logged an end.")
@logdir_option
@config_option
def prune(
    older_than: str, dry_run: bool, unfinished: bool, logdir: str | None, config: str | None
) -> None:
    """Remove the logs of old jobs.

    It keeps jobs that still run, the daemon's own logs, and all that gpumond did not write.
    """
    from gpumond.daemon.settings import load_logdir
    from gpumond.workflows.prune import prune_jobs

    directory = load_logdir(logdir, config)
    prune_jobs(directory, older_than, dry_run=dry_run, unfinished=unfinished, say=click.echo)


@main.command()
@logdir_option
@click.option("--serve/--no-serve", default=True, help="Serve TensorBoard afterwards.")
@click.option("--port", type=click.IntRange(0, 65535), help="[default: 6006, or the next free]")
def demo(logdir: str | None, serve: bool, port: int | None) -> None:
    """Monitor a short training run, or replay one without a GPU."""
    from gpumond.daemon.settings import load_logdir
    from gpumond.workflows.demo import run_demo

    run_demo(load_logdir(logdir), serve=serve, port=port, say=click.echo)
