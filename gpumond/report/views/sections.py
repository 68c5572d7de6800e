"""What a report shows to people, and in which order."""

from collections.abc import Iterator, Sequence

from gpumond.model.printing import units
from gpumond.model.printing.text import counted
from gpumond.model.printing.units import MISSING, duration, number, percent, whole
from gpumond.report.analyse.gpu_figures import GpuFigures, Usage
from gpumond.report.analyse.job_figures import CUT_OFF, FAILED, RUNNING, JobFigures
from gpumond.report.findings.comparison import ComparedRun, Comparison
from gpumond.report.findings.finding import Finding
from gpumond.report.findings.report import JobListing, Report
from gpumond.report.findings.verdict import UNEXPLAINED
from gpumond.report.views.brief import brief_sections
from gpumond.report.views.captures import capture_sections, change_sections, traces_subject
from gpumond.report.views.document import Block, Card, Document, Fields, Table
from gpumond.report.views.outliers import odd_gpus, odd_ranks
from gpumond.report.views.region_tables import region_table
from gpumond.report.views.time_bars import time_bars

_JOBS_LISTED = 10
_RANK_COLUMNS = 6
_COMMIT_DIGITS = 12
_NAME_RANKS = ("straggler", "hang", "crash")
_FOUND_BY = {
    "optimizer": "A step is an update by the optimizer.",
    "backward": "No optimizer was seen, so a step is a backward pass.",
    "lightning": "The steps are Lightning's.",
    "transformers": "The steps are the Hugging Face Trainer's.",
    "batches": "Nothing was trained, so a step is a batch of the DataLoader.",
    "calls": "Nothing was trained, so a step is a call of the model.",
}


def report_document(report: Report) -> Document:
    job = report.job
    sections = _job_sections(job, report.findings) if job else {}
    sections |= capture_sections(report)
    sections["Usage"] = _usage(report.usage) if report.usage and not job else []
    sections["GPUs"] = list(_gpus(report.gpus, report.findings if job else None))
    sections["Other jobs" if job else "Jobs"] = _jobs(report.other_jobs)
    sections["Skipped"] = [list(report.skipped)]
    sections["Not measured"] = [list(report.not_measured)]
    has_ended_badly = job is not None and job.state in (FAILED, CUT_OFF)
    is_unexplained = report.verdict.startswith(UNEXPLAINED)
    sections = {title: blocks for title, blocks in sections.items() if any(blocks)}
    bars = time_bars(job, report.findings) if job else []
    return Document(
        verdict=report.verdict,
        is_well=not (report.findings or report.command or has_ended_badly or is_unexplained),
        subject=_subject(report),
        findings=[_card(finding, job) for finding in report.findings],
        sections=sections,
        facts=_facts(job) if job else {},
        bars=bars,
        brief=brief_sections(report, job, bars, sections) if job else None,
    )


def _facts(job: JobFigures) -> Fields:
    cards = [name if count == 1 else f"{count} x {name}" for name, count in job.cards.items()]
    facts = {
        "Program": job.program,
        "torch": job.torch,
        "GPUs" if sum(job.cards.values()) > 1 else "GPU": units.listed(cards),
        "Commit": job.commit and job.commit[:_COMMIT_DIGITS],
    }
    return {name: text for name, text in facts.items() if text}


def _subject(report: Report) -> str:
    if job := report.job:
        hosts = sorted({rank.host for rank in job.ranks})
        where = f"{counted(len(job.ranks), 'rank')} on {units.listed(hosts, 3)}"
        state, part = job.state, ""
        if job.is_partial and job.steps:
            part = f" Only steps {job.steps.first:,} to {job.steps.last:,} are counted."
            if state == RUNNING:  # it may have ended since
                state += f" at step {job.steps.last:,}"
        return f"Job {job.name}, {state}: {where}, from {units.clock(job.began)}.{part}"
    if command := report.command:
        return f"The latest command is {command.name}, from {units.clock(command.began)}."
    if report.captures:
        return traces_subject(report.captures)
    hosts = sorted({gpu.host for gpu in report.gpus})
    usage = report.usage
    when = f", from {units.clock(usage.began)} to {units.clock(usage.ended)}" if usage else ""
    return f"{counted(len(report.gpus), 'GPU')} on {units.listed(hosts, 3)}{when}."


def _card(finding: Finding, job: JobFigures | None) -> Card:
    title, cost = finding.placed_title, finding.cost.text
    if job and len(job.ranks) > 1 and finding.rank is not None and finding.kind not in _NAME_RANKS:
        title += f", on rank {finding.rank}"
    fields = {"Evidence": " ".join(finding.evidence), "Cost": f"{cost[0].upper()}{cost[1:]}."}
    fields["Try"] = finding.advice
    return Card(title, finding.kind, fields, finding.location, finding.source)


def _job_sections(job: JobFigures, findings: Sequence[Finding]) -> dict[str, list[Block]]:
    whose = f" of rank {job.lead_rank}" if len(job.ranks) > 1 else ""
    sections: dict[str, list[Block]] = {f"Wall time{whose}": [_wall_time(job)]}
    if steps := job.steps:
        left_out = f", after {steps.warm_up_count:,} of warm-up" if steps.warm_up_count else ""
        about = f"{counted(steps.count, 'step')}{left_out}. Times are in ms, and memory in MiB."
        if job.steps_found_by is not None:
            about += f" {_FOUND_BY.get(job.steps_found_by, '')}"
        in_steps = [region for region in job.regions if region.in_steps]
        sections[f"The training step{whose}"] = [about, region_table(in_steps)]
    sections[f"Where the host stands in a step{whose}"] = _lines(job)
    if outside := [region for region in job.regions if not region.in_steps]:
        title = "Outside the training step" if job.steps else "Regions"
        sections[title + whose] = [region_table(outside)]
    if job.worker_regions:
        sections["In DataLoader workers"] = [region_table(job.worker_regions)]
    sections["Throughput and energy"] = list(_throughput(job))
    sections["Ranks"] = odd_ranks(_ranks(job), job.ranks, findings) if len(job.ranks) > 1 else []
    return sections


def _wall_time(job: JobFigures) -> Table:
    wall = job.wall
    parts = [
        ("start-up", wall.startup_s),
        ("training", wall.training_s),
        ("  of which warm-up", wall.warm_up_s),
        ("  of which captures", wall.captured_s),
        *((f"phase {path}", seconds) for path, seconds in wall.phases_s.items()),
        ("other regions", wall.other_regions_s),
        ("untimed", wall.untimed_s),
        ("total", wall.total_s),
    ]
    rows = [[n, duration(s), percent(s / wall.total_s)] for n, s in parts if s >= 0.0005]
    return Table(["", "time", "share"], rows)


def _lines(job: JobFigures) -> list[Block]:
    rows = [
        [
            str(line.location),
            line.call or "",
            number(line.ms_per_step),
            number(line.idle_ms_per_step),
        ]
        for line in job.lines
    ]
    idle = "GPU idle, ms" if any(rank.gpus for rank in job.ranks) else "outside the model, ms"
    return [Table(["line", "calls", "ms a step", idle], rows, text_columns=2)] if rows else []


def _throughput(job: JobFigures) -> Iterator[Block]:
    rows = [
        [name, number(rate.per_second), number(rate.total), units.energy(rate.joules_each or None)]
        for name, rate in job.throughput.items()
    ]
    if rows:
        yield Table(["", "a second", "in all", "GPU energy for each"], rows)
    if job.energy_joules is not None:
        yield f"Its GPUs used {units.energy(job.energy_joules)} from its start to its end."


def _ranks(job: JobFigures) -> Table:
    paths = list({path: None for rank in job.ranks for path in rank.regions_ms})[:_RANK_COLUMNS]
    is_mixed = len({rank.state for rank in job.ranks}) > 1
    rows = []
    for rank in job.ranks:
        names = str(rank.rank), rank.host, ", ".join(rank.gpus), rank.state if is_mixed else ""
        figures = rank.step_ms, *map(rank.regions_ms.get, paths), rank.cuda_peak_mib, rank.rss_mib
        rows.append([*names, f"{rank.steps:,}", *map(number, figures)])
    heading = ["rank", "host", "GPU", "state", "steps", "step, ms", *paths]
    return Table([*heading, "CUDA peak, MiB", "RSS, MiB"], rows, text_columns=4)


def _gpus(gpus: Sequence[GpuFigures], of_job: Sequence[Finding] | None) -> Iterator[Block]:
    rows = []
    for gpu in gpus:
        means = [whole(p, "%") for p in (gpu.utilization, gpu.sm_activity, gpu.tensor_activity)]
        memory, power = units.memory(gpu.peak_memory_mib), whole(gpu.watts, " W")
        figures = [*means, memory, power, units.energy(gpu.energy_joules), _throttling(gpu)]
        count = sum(incident.count for incident in gpu.incidents)
        rows.append([gpu.label, gpu.name or MISSING, *figures, str(count)])
    heading = ["", "card", "busy", "SM", "tensor", "peak memory", "power", "energy", "throttled"]
    if rows:
        table = Table([*heading, "incidents"], rows, text_columns=2)
        yield from [table] if of_job is None else odd_gpus(table, gpus, of_job)
    if any(gpu.during == "training" for gpu in gpus):
        yield "Means are of the training steps; peak memory and energy are of the whole job."
    incidents = sorted((i for gpu in gpus for i in gpu.incidents), key=lambda i: i.wall_time)
    if incidents:
        yield [units.dated(each.wall_time, each.message, each.count) for each in incidents]


def _throttling(gpu: GpuFigures) -> str:
    causes = {cause: p for cause, p in gpu.throttled_percent.items() if p is not None}
    slowed = ", ".join(f"{cause} {p:.0f}%" for cause, p in causes.items() if p >= 0.5)
    return slowed or ("no" if causes else MISSING)


def _usage(usage: Usage) -> list[Block]:
    rows = []
    for row in [*usage.accounts, usage.total]:
        forgotten = row.forgotten_gpu_hours or None, row.forgotten_gib_hours or None
        hours = row.busy_gpu_hours, row.idle_gpu_hours, *forgotten, row.unknown_gpu_hours or None
        rows.append([row.name, *map(number, (*hours, row.kwh)), whole(row.busy_percent, "%")])
    heading = [usage.by, "busy GPU-hours", "idle GPU-hours", "of them forgotten"]
    heading += ["forgotten GiB-hours", "not measured", "kWh", "busy"]
    return [Table(heading, rows), usage.rule]


def _jobs(jobs: Sequence[JobListing]) -> list[Block]:
    rows = []
    for job in jobs[:_JOBS_LISTED]:
        took = duration(job.ended - job.began)
        rows.append([job.name, units.clock(job.began), took, str(job.rank_count)])
    more = f"{len(jobs) - len(rows):,} more are in --json. " if len(jobs) > len(rows) else ""
    table = Table(["name", "began", "took", "ranks"], rows, text_columns=2)
    return [table, f"{more}Choose one with --run NAME."] if jobs else []


def comparison_document(comparison: Comparison) -> Document:
    a, b = comparison.a, comparison.b
    before, after = _compared_figures(a), _compared_figures(b)
    rows = []
    for name in before | after:
        old, new = before.get(name), after.get(name)
        change = f"{new / old - 1:+.1%}" if old and new is not None else MISSING
        rows.append([name, number(old), number(new), change])
    blocks: list[Block] = [Table(["", "A", "B", "change"], rows)]
    for title, side, other in (("Only in A", a, b), ("Only in B", b, a)):
        if kinds := sorted(set(side.kinds) - set(other.kinds)):
            blocks.append(f"{title}: {units.listed(kinds)}.")
    subject = f"A is {a.name} ({a.state}), and B is {b.name} ({b.state})."
    is_well = not comparison.failure(0) and not comparison.is_same_job
    sections = {"": blocks} | change_sections(comparison.operators)
    return Document(comparison.verdict, is_well, subject, [], sections)


def _compared_figures(run: ComparedRun) -> dict[str, float]:
    rates = {f"{name} a second": rate.value for name, rate in run.rates.items()}
    return rates | {f"{path}, ms a step": ms for path, ms in run.regions_ms.items()}
