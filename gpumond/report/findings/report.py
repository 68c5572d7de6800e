"""All that a report says, and its verdict."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpumond.model import units
from gpumond.model.captures import Capture
from gpumond.model.text import counted
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.gpu_figures import GpuFigures, Usage
from gpumond.report.analyse.job_figures import CUT_OFF, FAILED, SILENT_AFTER_S, JobFigures
from gpumond.report.findings import verdict as verdicts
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


def verdict_of(found: Sequence[Finding], job: JobFigures | None, account: Account) -> str:
    ending = _bad_ending(job, account)
    nothing = "Nothing" if ending else "Healthy: nothing"
    if found:
        verdict = verdicts.of_findings(found)
    elif job and job.steps:
        verdict = verdicts.of_steps(job, job.steps, account, ended_well=not ending)
    elif job:
        verdict = "Nothing wrong was found, but no training step was timed."
    elif not account.gpus:
        return ending
    else:
        verdict = f"{nothing} wrong was found on {counted(len(account.gpus), 'GPU')}."
    if ending:
        verdict = f"{ending} {verdict}"
    if any(gpu.header.source == "replay" for gpu in account.gpus):
        return f"REPLAY of a recording: {verdict}"
    return verdict


def _bad_ending(job: JobFigures | None, account: Account) -> str:
    if job and (failed := [rank.rank for rank in job.ranks if rank.state == FAILED]):
        return f"{f'Rank {failed[0]}' if job.ranks[1:] else 'The run'} ended with {job.error}."
    if command := account.command:
        if command.error:
            return f"The command ended with {command.error} before it timed any region."
        how = "." if command.ended else ": it is starting, has no timer, or was killed."
        return f"The latest command has timed no region{how}"
    if account.command_error:
        return f"The command ended with {account.command_error}."
    if job and job.state == CUT_OFF:
        silent_s = max(rank.silent_s for rank in account.ranks)
        if silent_s >= SILENT_AFTER_S:
            held = units.duration(silent_s)
            return f"The run stayed on its GPU for {held} after its last region."
        return "The run was killed, or hangs."
    return ""
