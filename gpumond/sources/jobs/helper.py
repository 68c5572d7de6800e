"""The process that reads other users' job logs, so that the daemon itself never opens one.

For each line on its input, a JSON list of the daemon's GPU UUIDs, it writes one JobListing.
"""

import dataclasses
import itertools
import json
import resource
import sys
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from gpumond.logs.layout import host_name
from gpumond.logs.live.scanner import JobScanner
from gpumond.model.health.job_status import JobListing, JobStatus

MOST_JOBS = 64

_SEARCH_S = 1.0
_MOST_MEMORY_BYTES = 256 << 20


def for_daemon(listing: JobListing, gpu_uuids: Collection[str]) -> JobListing:
    """A bounded number of this machine's jobs, without their ranks."""
    jobs = [job for job in listing.jobs if _runs_here(job, gpu_uuids)]
    faults = list(listing.faults)
    if len(jobs) > MOST_JOBS:
        faults.append(f"Over {MOST_JOBS} jobs run here. The rest have no series and no alerts.")
    chosen = _in_turns(jobs)[:MOST_JOBS]
    brief = [dataclasses.replace(job, ranks=[], per_second={}) for job in chosen]
    return JobListing(brief, faults, listing.is_read)


def _runs_here(job: JobStatus, gpu_uuids: Collection[str]) -> bool:
    """In a container, a job has another host name and the same GPUs."""
    here = host_name()
    return any(rank.host == here or rank.gpu_uuid in gpu_uuids for rank in job.ranks)


def _in_turns(jobs: Sequence[JobStatus]) -> list[JobStatus]:
    """One of each user's, then another. Those that hang come first."""
    by_user = defaultdict(list)
    for job in sorted(jobs, key=lambda job: job.state != "hung"):
        by_user[job.user].append(job)
    return [job for turn in itertools.zip_longest(*by_user.values()) for job in turn if job]


def main(logdir: Path) -> None:
    limits = (_MOST_MEMORY_BYTES, *resource.getrlimit(resource.RLIMIT_DATA))
    least = min(limit for limit in limits if limit != resource.RLIM_INFINITY)
    resource.setrlimit(resource.RLIMIT_DATA, (least, least))
    scanner = JobScanner(logdir, _SEARCH_S)
    for line in sys.stdin:
        listing = for_daemon(scanner.scan(), set(json.loads(line)))
        print(json.dumps(listing, default=vars), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
