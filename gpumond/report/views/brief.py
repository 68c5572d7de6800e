"""The short form of a job's report: what follows the findings when the tables are left out."""

import statistics
from collections.abc import Iterator, Sequence

from gpumond.model.printing import units
from gpumond.model.printing.text import counted
from gpumond.report.analyse.gpu_figures import GpuFigures
from gpumond.report.analyse.job_figures import JobFigures
from gpumond.report.findings.report import Report
from gpumond.report.views.document import Bar, Block, Fields, Sections
from gpumond.report.views.region_tables import region_table

_NOTES_SHOWN = 2
_RATES_SHOWN = 2
_REGION_COLUMNS = 7
_OF_A_CAPTURE = ("Hints", "Inside the", "Operators")


def brief_sections(
    report: Report, job: JobFigures, bars: Sequence[Bar], full: Sections
) -> Sections:
    fields = {bar.title: _in_words(bar) for bar in bars} | dict(_pace(job))
    sections: dict[str, Sequence[Block]] = {"Where the time went": [fields | _gpus(report.gpus)]}
    if job.regions and not job.steps:
        sections["Regions"] = [region_table(job.regions).first_columns(_REGION_COLUMNS)]
    sections |= {title: full[title] for title in full if title.startswith(_OF_A_CAPTURE)}
    for title, notes in ("Skipped", report.skipped), ("Not measured", report.not_measured):
        if notes:
            sections[_with_count(title, len(notes))] = [list(notes[:_NOTES_SHOWN])]
    return sections


def _with_count(title: str, count: int) -> str:
    return f"{title} ({_NOTES_SHOWN} of {count})" if count > _NOTES_SHOWN else title


def _in_words(bar: Bar) -> str:
    parts = ", ".join(f"{part.name} {units.percent(part.share)}" for part in bar.segments)
    return f"{bar.time}: {parts}"


def _pace(job: JobFigures) -> Iterator[tuple[str, str]]:
    rates = [f"{units.number(rate.per_second)} {name}" for name, rate in job.throughput.items()]
    if rates:
        yield "Pace", f"{units.listed(rates, _RATES_SHOWN)} a second"


def _gpus(gpus: Sequence[GpuFigures]) -> Fields:
    if not gpus:
        return {}
    parts = []
    if busy := [gpu.utilization for gpu in gpus if gpu.utilization is not None]:
        low, high = units.whole(min(busy)), units.whole(max(busy))
        text = f"{low}% busy" if low == high else f"{low} to {high}% busy"
        if all(gpu.during == "all" for gpu in gpus):
            text += " over the whole job"
        parts.append(text)
    if peaks := [gpu.peak_memory_mib for gpu in gpus if gpu.peak_memory_mib is not None]:
        parts.append(f"{units.memory(max(peaks))} at the peak")
    if watts := [gpu.watts for gpu in gpus if gpu.watts is not None]:
        parts.append(units.whole(statistics.fmean(watts), " W each" if gpus[1:] else " W"))
    if incidents := sum(incident.count for gpu in gpus for incident in gpu.incidents):
        parts.append(counted(incidents, "incident"))
    if not parts:
        return {}
    return {counted(len(gpus), "GPU") if gpus[1:] else gpus[0].label: ", ".join(parts)}
