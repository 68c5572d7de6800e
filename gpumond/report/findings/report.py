"""All that a report says."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpumond.model.captures import Capture
from gpumond.report.analyse.gpu_figures import GpuFigures, Usage
from gpumond.report.analyse.job_figures import JobFigures
from gpumond.report.findings.finding import Finding
from gpumond.report.read.commands import LoggedCommand

REPORT_VERSION = 1


@dataclass(frozen=True)
class JobListing:
    name: str
    began: float
    ended: float
    rank_count: int


@dataclass(frozen=True)
class Report:
    verdict: str
    findings: Sequence[Finding]
    job: JobFigures | None
    command: LoggedCommand | None
    usage: Usage | None
    gpus: Sequence[GpuFigures]
    other_jobs: Sequence[JobListing]
    not_measured: Sequence[str]
    skipped: Sequence[str]
    captures: Sequence[Capture] = ()
    hints: Sequence[Finding] = ()  # they have no bearing on the verdict

    def as_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        for finding in [*fields["findings"], *fields["hints"]]:
            del finding["weight"]
        return {"version": REPORT_VERSION, **fields}

    def to_json(self) -> str:
        return json.dumps(self.as_dict(), indent=2)
