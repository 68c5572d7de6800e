"""The commands that end in a report. All but `run` need only the logs, on any platform."""

import contextlib
import io
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TextIO

import click

from gpumond.cli.commands import capture_option, logdir_option, main
from gpumond.model.errors import GpumondError, SettingError
from gpumond.model.printing.text import counted, printable

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _choice_of_logs(command: Callable[..., None]) -> Callable[..., None]:
    for decorate in (
        click.option("--until", metavar="WHEN", help="Leave out what came after this."),
        click.option(
            "--since", metavar="WHEN", help="A step, or 2h, yesterday, '2026-03-01 14:30'."
        ),
        click.option("--run", metavar="JOB", help="A job's name, or a part of it."),
        click.argument("directories", metavar="[DIR]...", nargs=-1),
    ):
        command = decorate(command)
    return command


@contextlib.contextmanager
def _writing(name: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # click ends quietly, as after `| head`
    except OSError as error:
        raise GpumondError(f"Cannot write {name}: {error.strerror}.") from None


@contextlib.contextmanager
def _standard_output() -> Iterator[TextIO]:
    if sys.stdout is None:
        raise GpumondError("The standard output is closed.")
    with _writing("the standard output"):
        yield sys.stdout


@contextlib.contextmanager
def _output(name: str) -> Iterator[IO[str]]:
    """A file that is replaced only once it is whole, or for `-` the standard output."""
    from gpumond.logs.disk.files import replacing

    if not name.strip():
        raise SettingError("The name of the file is empty. Give one, or - for the output.")
    with contextlib.ExitStack() as stack:
        if name == "-":
            file = stack.enter_context(_standard_output()).buffer
        else:
            stack.enter_context(_writing(name))
            file = stack.enter_context(replacing(Path(name).expanduser()))
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        yield text
        text.detach()


@main.command(context_settings={"allow_interspersed_args": False})
@logdir_option
@click.option("--interval", metavar="TIME", help="5, 0.5, 500ms or 1m. [default: 1]")
@click.option("--no-auto", is_flag=True, help="Time only what the program times itself.")
@capture_option
@click.option("--stop-on-hang", is_flag=True, help="End the command if it hangs, and exit 124.")
@click.argument("command", nargs=-1, required=True)
def run(command: Sequence[str], no_auto: bool, stop_on_hang: bool, **flags: object) -> None:
    """Run a command, time its training, monitor its GPUs, and report on it.

    For example: gpumond run -- python train.py
    """
    from gpumond.workflows.run import run_monitored, settings_for

    run_monitored(command, settings_for(flags), auto=not no_auto, stop_on_hang=stop_on_hang)


@main.command()
@_choice_of_logs
@click.option("--by", type=click.Choice(["user", "job", "gpu"]), help="Report usage instead.")
@click.option("--full", is_flag=True, help="Print all the figures, not only what matters most.")
@_json_option
@click.option("--html", metavar="FILE", help="Also write a page with charts.")
def report(full: bool, as_json: bool, html: str | None, **choice: Any) -> None:
    """Say why the latest job is slow, and what it cost.

    Without a job, or with --by, it gives the usage of the GPUs. DIR is runs/ by default.
    In its place can stand a trace of torch.profiler, TRACE.json or TRACE.json.gz.
    """
    from gpumond.report.build import build_report
    from gpumond.report.choice import request_for
    from gpumond.report.views import charts, page, sections, terminal
    from gpumond.report.views.progress import ReadProgress

    if as_json and html == "-":
        raise SettingError("--json and --html - would both go to the output. Name a file.")
    request = request_for(**choice)
    with ReadProgress() as progress:
        result, account = build_report(request, progress, for_charts=html is not None)
    document = sections.report_document(result)
    if html != "-":
        with _standard_output() as out:
            if as_json:
                click.echo(result.to_json())
            else:
                terminal.show(document, out, full=full)
    if html is not None:
        with _output(html) as file:
            file.write(page.render(document, charts.figure(result, account)))
        if html != "-":
            click.echo(f"Wrote {printable(html)}", err=True)


@main.command()
@_choice_of_logs
@click.option("--csv", metavar="FILE", required=True, help="The file to write, or - to print.")
def export(csv: str, **choice: Any) -> None:
    """Write every logged value as a row of CSV."""
    from gpumond.report.build import read_scalars
    from gpumond.report.choice import request_for
    from gpumond.report.views.export import write_csv
    from gpumond.report.views.progress import ReadProgress

    with ReadProgress() as progress:
        entries, reader = read_scalars(request_for(**choice), progress)
        with _output(csv) as file:
            rows = write_csv(entries, file)
    for note in reader.skip_notes():
        click.echo(f"Skipped {printable(note)}", err=True)
    if csv != "-":
        click.echo(f"Wrote {counted(rows, 'row')} to {printable(csv)}", err=True)


@main.command()
@click.argument("a")
@click.argument("b")
@click.option("--fail-above", metavar="PERCENT", help="Exit 1 if B is surely this much slower.")
@_json_option
def compare(a: str, b: str, fail_above: str | None, as_json: bool) -> None:
    """Say whether job B is slower than job A.

    Each is a log directory, of which the latest run counts, a trace of torch.profiler, or what
    `report --json` printed.
    """
    from gpumond.logs.layout import matching_logdirs
    from gpumond.report.build import load_compared_run
    from gpumond.report.findings import comparison as comparing
    from gpumond.report.views import sections, terminal
    from gpumond.report.views.progress import ReadProgress

    limit = None if fail_above is None else _share(fail_above)
    with ReadProgress() as progress:
        sides = [load_compared_run(matching_logdirs(text), progress) for text in (a, b)]
    comparison = comparing.compare(*sides)
    with _standard_output() as out:
        if as_json:
            click.echo(comparison.to_json(limit))
        else:
            terminal.show(sections.comparison_document(comparison), out)
    if failure := comparison.failure(limit):
        raise GpumondError(failure)
    if limit is not None and comparison.slowdown > limit:
        click.echo(f"The noise leaves {100 * limit:g}% in doubt. Longer runs would tell.", err=True)


def _share(percent: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (value := float(percent.strip().removesuffix("%"))) < math.inf:
            return value / 100
    raise SettingError(f"--fail-above {percent!r} is not a percentage. Write it like 5.")
