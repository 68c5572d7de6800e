"""`gpumond prune`: removing the logs of old jobs, and saying what stays and why."""

import os
import time
from pathlib import Path, PurePath

from gpumond.daemon.parsers import parse_age
from gpumond.logs import layout
from gpumond.logs.liveness import Liveness, LocalProcesses, liveness
from gpumond.logs.reader import NewerFormatError
from gpumond.logs.stored_jobs import StoredJob, delete, stored_jobs
from gpumond.model.errors import GpumondError, SettingError
from gpumond.model.faults import Say
from gpumond.model.printing import units
from gpumond.model.printing.text import counted, printable


def prune_jobs(logdir: Path, older_than: str, *, dry_run: bool, unfinished: bool, say: Say) -> None:
    """Raises at the end if something that should have gone could not be removed."""
    try:
        age_s = parse_age(older_than)
    except ValueError as error:
        raise SettingError(f"--older-than {older_than!r} {error}.") from None
    pruning = _Pruning(logdir, time.time() - age_s, dry_run, unfinished, say)
    for name in _names_in_jobs(logdir):
        pruning.visit(layout.JOBS / name)
    pruning.finish()


def _names_in_jobs(logdir: Path) -> list[str]:
    jobs = logdir / layout.JOBS
    if not os.path.isdir(logdir):
        raise GpumondError(f"{logdir} is not a directory. Name the log directory with --logdir.")
    if os.path.islink(jobs):
        raise GpumondError(
            f"{jobs} is a link, and links are not followed. Give --logdir a directory that has "
            "the real one as jobs/."
        )
    try:
        return sorted(os.listdir(jobs))
    except FileNotFoundError:
        if not os.path.isdir(logdir / layout.STATE):  # or it is a daemon's, and has had no job
            _refuse_if_jobs_are_elsewhere(logdir)
        return []
    except OSError as error:
        raise GpumondError(f"Cannot read {jobs}: {error.strerror}.") from None


def _refuse_if_jobs_are_elsewhere(logdir: Path) -> None:
    """Or a crontab with the wrong directory would remove nothing for years, and never say so."""
    below = (path for depth in ("*", "*/*") for path in logdir.glob(f"{depth}/{layout.JOBS}"))
    if jobs := logdir if logdir.name == layout.JOBS.name else next(below, None):
        raise GpumondError(
            f"{logdir} has no jobs/. Give --logdir a directory that has, such as {jobs.parent}."
        )


class _Pruning:
    """One pass over the jobs, with its counts."""

    def __init__(
        self, logdir: Path, before: float, dry_run: bool, unfinished: bool, say: Say
    ) -> None:
        self._logdir = logdir
        self._before = before
        self._dry_run = dry_run
        self._unfinished = unfinished
        self._say: Say = lambda line: say(printable(line))
        self._verb = "Would remove" if dry_run else "Removed"
        self._processes = LocalProcesses()
        self._removed = self._removed_bytes = self._newer = self._of_others = self._failed = 0

    def visit(self, directory: PurePath) -> None:
        path = self._logdir / directory
        if os.path.islink(path):
            self._say(f"Kept {directory}: it is a link.")
        elif os.path.isdir(path):
            try:
                self._prune(directory)
            except OSError as error:
                self._note_failure(directory, error)

    def finish(self) -> None:
        size = units.memory(self._removed_bytes / units.MIB)
        lines = [f"{self._verb} {counted(self._removed, 'job')} ({size}) from {self._logdir}."]
        if self._newer:
            lines.append(f"Kept {counted(self._newer, 'newer job')}.")
        if self._of_others:
            others = counted(self._of_others, "job")
            lines.append(f"Kept {others} of other users, which they or root can remove.")
        if self._removed and not self._dry_run:
            lines.append("Restart any TensorBoard that shows this directory.")
        self._say(" ".join(lines))
        if self._failed:
            raise GpumondError(f"{counted(self._failed, 'job')} could not be removed.")

    def _prune(self, directory: PurePath) -> None:
        jobs = stored_jobs(self._logdir, directory)
        subject = f"one launch of {directory}" if len(jobs) > 1 else str(directory)
        removed = [job for job in jobs if self._may_go(job, subject)]
        for job in removed:
            if not self._dry_run:
                delete(self._logdir, job)
            self._removed += 1
            self._removed_bytes += job.size
            self._say(f"{self._verb} {subject}, last written {units.clock(job.last_write)}.")
        is_left = os.path.lexists(self._logdir / directory)
        if removed and len(removed) == len(jobs) and is_left and not self._dry_run:
            self._say(f"Kept what gpumond did not write in {directory}.")

    def _may_go(self, job: StoredJob, subject: str) -> bool:
        if job.last_write >= self._before:
            self._newer += 1
            return False
        if not all(_is_at_our_disposal(file.owner) for file in job.files):
            self._of_others += 1
            return False
        if reason := self._reason_to_keep(job):
            self._say(f"Kept {subject}: {reason}")
        return reason is None

    def _reason_to_keep(self, job: StoredJob) -> str | None:
        try:
            state = liveness(self._logdir, job, self._processes)
        except NewerFormatError:
            return "it is in a newer log format. Upgrade gpumond."
        if state is Liveness.RUNNING:
            return "it is still running."
        if state is Liveness.UNKNOWN and not self._unfinished:
            return "it logged no end, and may be running on another host. If not, add --unfinished."
        return None

    def _note_failure(self, directory: PurePath, error: OSError) -> None:
        try:
            owner = (self._logdir / directory).lstat().st_uid
        except FileNotFoundError:  # another prune was quicker
            return
        except OSError:
            owner = os.geteuid()
        if _is_at_our_disposal(owner):
            self._failed += 1
            self._say(f"Cannot remove {directory}: {error.strerror}.")
        else:
            self._of_others += 1


def _is_at_our_disposal(owner: int) -> bool:
    return os.geteuid() in (0, owner)
