"""`gpumond.diagnose()`: the report as a Python object."""

import linecache
import os
import re
from dataclasses import replace
from datetime import date

from gpumond.model.errors import SettingError
from gpumond.report.build import build_report
from gpumond.report.choice import request_for
from gpumond.report.findings.finding import Finding
from gpumond.report.findings.report import Report
from gpumond.report.views import page, terminal
from gpumond.report.views.sections import report_document

Limit = str | float | date | None

_CELL = re.compile(r"ipykernel_\d+[/\\]\d+\.py$|^<ipython-input-")


class Diagnosis(Report):
    """A report that shows its short form at a prompt, and its tables in a notebook."""

    def __repr__(self) -> str:
        return terminal.plain_text(report_document(self))

    def _repr_html_(self) -> str:
        return page.for_notebook(report_document(self))


def diagnose(
    *logdirs: str | os.PathLike[str],
    run: str | None = None,
    since: Limit = None,
    until: Limit = None,
) -> Diagnosis:
    """What `gpumond report` says, with attributes as in its JSON.

    `since` and `until` take what the command's flags take, a step, a Unix time or a datetime.
    """
    for logdir in logdirs:
        if not isinstance(logdir, str | os.PathLike):
            kind = type(logdir).__name__
            raise SettingError(f"diagnose() takes paths, not a {kind}. Give each by itself.")
    if not isinstance(run, str | None):
        raise SettingError(f"run={run!r} cannot be used. Give a job's name, or a part of it.")
    request = request_for([os.fspath(each) for each in logdirs], run, _typed(since), _typed(until))
    diagnosis = Diagnosis(**vars(build_report(request)[0]))
    return replace(diagnosis, findings=[_quoting_its_cell(each) for each in diagnosis.findings])


def _quoting_its_cell(finding: Finding) -> Finding:
    """A notebook's cell is no file. IPython keeps it in linecache, named by a hash of its text."""
    place = finding.location
    if place is None or not _CELL.search(place.file) or place.file not in linecache.cache:
        return finding
    return replace(finding, source=linecache.getline(place.file, place.line).strip() or None)


def _typed(limit: Limit) -> str | None:
    return None if limit is None else str(limit)
