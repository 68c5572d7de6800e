"""The names in a log directory."""

import glob
import os
import re
import socket
import zlib
from pathlib import Path, PurePath

from gpumond.model.errors import SettingError

DEFAULT_LOGDIR = "runs"
HOST_RUN = PurePath("host")
COMMAND_RUN = PurePath("command")
JOBS = PurePath("jobs")
STATE = PurePath(".gpumond")

_GPU_RUN = re.compile(r"gpu_([0-9]+)(_mig_.+_[0-9a-f]{8})?")
_EVENT_FILE = re.compile(r"events\.out\.tfevents\.([0-9]{10})\.(.*)\.gpumond")
_MAX_NAME_BYTES = 120


def host_name() -> str:
    return socket.gethostname()


def resolve_logdir(logdir: str | os.PathLike[str]) -> Path:
    """The absolute path for what a user typed, with `~` and `{host}` filled in."""
    text = os.fspath(logdir)
    if not text.strip() or "\0" in text:
        raise SettingError(f"The log directory {text!r} is not a path. Give one, such as runs/.")
    text = os.path.expanduser(text).replace("{host}", safe_name(host_name()))
    try:
        os.fsencode(text)
        return Path(text).absolute()
    except UnicodeEncodeError as error:
        cause = f"This locale ({error.encoding}) cannot write the log directory {text!a}"
        raise SettingError(f"{cause}. Set PYTHONUTF8=1, or give another.") from None
    except FileNotFoundError:
        cause = "The working directory has been deleted"
        raise SettingError(f"{cause}. Give an absolute log directory, not {text!r}.") from None


def matching_logdirs(text: str) -> list[Path]:
    """For reading, where `{host}` stands for every host that has written."""
    resolve_logdir(text)  # raises if it is not a path
    text = os.path.expanduser(text)
    pattern = "*".join(map(glob.escape, text.split("{host}")))
    return [Path(found) for found in sorted(glob.glob(pattern)) or [text]]


def safe_name(text: str) -> str:
    """`text` as one file name that every platform takes and TensorBoard does not misread."""
    name = re.sub(r"[^\w.+=@-]+", "_", text).replace("tfevents", "tf_events")
    return name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore").strip(".") or "_"


def gpu_run(index: int) -> PurePath:
    return PurePath(f"gpu_{index}")


def instance_run(index: int, profile: str, uuid: str) -> PurePath:
    """With a part of the UUID, so that a later instance in its place has a run of its own."""
    tag = uuid.removeprefix("MIG-")[:8]
    if "/" in uuid:  # before driver 470 it is the card's UUID, and then the instance's IDs
        tag = f"{zlib.crc32(uuid.encode()):08x}"
    return PurePath(safe_name(f"gpu_{index}_mig_{profile}_{tag}"))


def gpu_runs(logdir: Path) -> dict[int | str, Path]:
    """The daemon's GPU directories that exist: a card's by number, a MIG instance's by name."""
    runs: dict[int | str, Path] = {}
    for match in filter(None, map(_GPU_RUN.fullmatch, _names_in(logdir))):
        runs[match[0] if match[2] else int(match[1])] = logdir / match[0]
    return runs


def is_daemon_run(directory: PurePath) -> bool:
    return directory.name == HOST_RUN.name or bool(_GPU_RUN.fullmatch(directory.name))


def event_files(directory: Path) -> list[Path]:
    """The event files that gpumond wrote in one directory, oldest first."""
    return [directory / name for name in sorted(filter(is_event_file, _names_in(directory)))]


def is_event_file(name: str, *, host: str | None = None) -> bool:
    match = _EVENT_FILE.fullmatch(name)
    return match is not None and (host is None or match[2] == safe_name(host))


def stamp_of(path: Path) -> int:
    """The Unix time in an event file's name: that of its first entry, or a little later."""
    return int(path.name.split(".")[3])


def next_event_file(existing: list[str], wall_time: float, host: str) -> str:
    """A name that sorts after all those in `existing`, even if the clock was set back."""
    stamps = (int(match[1]) + 1 for match in map(_EVENT_FILE.fullmatch, existing) if match)
    stamp = max(int(wall_time), max(stamps, default=0))
    return f"events.out.tfevents.{stamp:010d}.{safe_name(host)}.gpumond"


def _names_in(directory: Path) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError:
        return []
