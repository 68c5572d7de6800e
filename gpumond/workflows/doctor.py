"""What works on this machine, what does not, why, and the fix."""

import dataclasses
import importlib.metadata
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum
from importlib.metadata import entry_points
from pathlib import Path

from gpumond.daemon.monitor import BackgroundDaemon
from gpumond.daemon.settings import DaemonSettings
from gpumond.daemon.state import read_live_status
from gpumond.logs.disk.directories import check_writable
from gpumond.model.errors import GpumondError, NoDriverError
from gpumond.model.printing.units import disk_space, exact_seconds
from gpumond.model.samples import SOURCE_TITLES, tags_by_method
from gpumond.model.status import GpuStatus, Status
from gpumond.model.xid import APPLICATION_ERRORS
from gpumond.sinks.prometheus.listener import listen, metrics_url
from gpumond.sources.owners import OwnerLookup
from gpumond.workflows.crowding import find_crowding

_PROBE_TIMEOUT_S = 90.0
_LOW_DISK_BYTES = 10**9

# Words in the cause of a source's failure, and the fix.
_FIXES = {
    "version": "Reboot, or reload the driver: its library was upgraded while it ran.",
    "not loaded": "Load the driver (sudo modprobe nvidia). At boot, use `gpumond start --wait`.",
    "permission": "Give this user access to /dev/nvidia*, often through the group `video`.",
    "pynvml": "Reinstall the binding: pip uninstall pynvml nvidia-ml-py3; pip install nvidia-ml-py",
    "librar": "Install the NVIDIA driver. In a container, start it with --gpus all.",
    "path": "Put nvidia-smi, which comes with the driver, on PATH.",
}
_SEE_KERNEL_LOG = "Look for NVRM lines in the kernel log (sudo dmesg)."
_MIG_PRIVILEGE = (
    "needs the capability mig/monitor: read access to its device in /dev/nvidia-caps (see "
    "/proc/driver/nvidia/capabilities/mig/monitor) or, in a container, "
    "NVIDIA_MIG_MONITOR_DEVICES=all and CAP_SYS_ADMIN"
)
_VIEWER_PROBE = "import tensorboard.default, tensorboard; print(tensorboard.__version__)"
_TORCH_PROBE = "import torch; print(torch.__version__, torch.cuda.device_count())"


class Outcome(Enum):
    WORKS = "ok"
    LIMITED = "limited"
    BROKEN = "broken"


@dataclass(frozen=True)
class Check:
    outcome: Outcome
    subject: str
    finding: str
    fix: str | None = None
    details: Sequence[str] = ()


def run_checks(settings: DaemonSettings) -> list[Check]:
    assert settings.logdir
    with ThreadPoolExecutor() as pool:
        trials = {kind: pool.submit(_try_source, settings, kind) for kind in ("nvml", "smi")}
        viewer, torch = pool.submit(_check_viewer), pool.submit(_check_torch)
    return [
        *_check_sources({kind: trial.result() for kind, trial in trials.items()}),
        *_check_binding(),
        _check_owners(),
        _check_logdir(settings.logdir),
        *_check_crowding(settings.logdir),
        *_check_port(settings.prometheus, settings.logdir),
        viewer.result(),
        torch.result(),
    ]


def _try_source(settings: DaemonSettings, kind: str) -> Status | str:
    """A real sample, or why there is none."""
    interval_s, gpm = settings.interval_s, settings.gpm
    trial = DaemonSettings(logdir=None, interval_s=interval_s, source=kind, gpm=gpm, alerts=())
    try:
        daemon = BackgroundDaemon(trial, say=lambda message: None)
    except NoDriverError as error:
        return error.causes[kind]
    status = daemon.status()
    daemon.stop()
    return status


def _check_sources(trials: dict[str, Status | str]) -> Iterator[Check]:
    working = [trial for trial in trials.values() if isinstance(trial, Status)]
    for kind, trial in trials.items():
        title = SOURCE_TITLES[kind]
        if isinstance(trial, Status):
            role = "is used" if trial is working[0] else "stands by"
            yield Check(Outcome.WORKS, title, f"works, and {role}")
        else:
            fix = next((f for words, f in _FIXES.items() if words in trial.lower()), None)
            outcome = Outcome.LIMITED if working else Outcome.BROKEN
            yield Check(outcome, title, trial, fix or _SEE_KERNEL_LOG)
    first_with: dict[Sequence[str], str] = {}
    for check in (_check_gpu(gpu, status) for status in working[:1] for gpu in status.gpus):
        first = first_with.setdefault(tuple(check.details), check.subject)
        if check.details and first != check.subject:
            check = dataclasses.replace(check, details=[f"Measured as {first} is"])
        yield check


def _check_gpu(gpu: GpuStatus, status: Status) -> Check:
    subject = f"GPU {gpu.gpu.label}"
    if not gpu.up:
        cause = next(iter(gpu.unavailable.values()), "it gives no figures")
        return Check(Outcome.BROKEN, subject, f"is down: {cause}", _SEE_KERNEL_LOG)
    details = [f"By {method}: {tags}" for method, tags in tags_by_method(gpu.methods).items()]
    details += [f"Missing ({why}): {what}" for why, what in tags_by_method(gpu.unavailable).items()]
    title = f"{gpu.gpu.name or 'unnamed'}, driver {gpu.gpu.driver or 'unknown'}"
    check = Check(Outcome.WORKS, subject, title, details=details)
    faults = [
        incident.message
        for incident in status.incidents
        if (incident.gpu_index, incident.gpu_instance) == gpu.gpu.place[:2]
        and incident.code not in APPLICATION_ERRORS
    ]
    if faults:
        return dataclasses.replace(check, outcome=Outcome.BROKEN, fix=" ".join(faults))
    if fix := _fix_for_missing_figures(gpu, status):
        return dataclasses.replace(check, outcome=Outcome.LIMITED, fix=fix)
    return check


def _fix_for_missing_figures(gpu: GpuStatus, status: Status) -> str | None:
    card = gpu.gpu
    if card.mig and not card.instance:  # activity is measured on its instances
        if not any(each.gpu.instance and each.gpu.index == card.index for each in status.gpus):
            return (
                "It is in MIG mode, and no instance can be seen. Create some (nvidia-smi mig). "
                f"Seeing those of others {_MIG_PRIVILEGE}."
            )
        if "memory_used" not in gpu.values:
            return f"Reading the whole card's memory, processes and Xids {_MIG_PRIVILEGE}."
        return None
    if "utilization/sm" in gpu.values:
        return None
    missing = "Utilization and activity" if card.instance else "SM and tensor activity"
    return f"{missing} need GPM: Hopper or later, NVML, and no --no-gpm."


def _check_binding() -> Iterator[Check]:
    suppliers = set(importlib.metadata.packages_distributions().get("pynvml", ()))
    if len(suppliers) > 1:
        finding = f"{' and '.join(sorted(suppliers))} both supply the module pynvml"
        yield Check(Outcome.LIMITED, "NVML binding", finding, _FIXES["pynvml"])


def _check_owners() -> Check:
    if OwnerLookup().sees_host_pids:
        return Check(Outcome.WORKS, "Process owners", "can be looked up")
    finding = "unknown, since this container's PIDs are not the host's"
    return Check(Outcome.LIMITED, "Process owners", finding, "Start it with --pid host.")


def _check_logdir(logdir: Path) -> Check:
    subject = "Log directory"
    if (status := read_live_status(logdir)) and status.daemon:
        finding = f"daemon {status.daemon.pid} is writing to {logdir}"
        outcome = Outcome.LIMITED if status.faults else Outcome.WORKS
        return Check(outcome, subject, finding, details=status.faults)
    try:
        nearest = check_writable(logdir)
    except GpumondError as error:
        return Check(Outcome.BROKEN, subject, str(error))
    free = shutil.disk_usage(nearest).free
    finding = f"{logdir} can be written, with {disk_space(free)} free"
    if free < _LOW_DISK_BYTES:
        return Check(Outcome.LIMITED, subject, finding, "Make room, or set --max-size.")
    return Check(Outcome.WORKS, subject, finding)


def _check_crowding(logdir: Path) -> Iterator[Check]:
    if crowding := find_crowding(logdir):
        yield Check(Outcome.LIMITED, "Old logs", crowding.finding, crowding.fix)


def _check_port(address: tuple[str, int] | None, logdir: Path) -> Iterator[Check]:
    status = read_live_status(logdir)
    if status and status.daemon and status.daemon.metrics_url:
        yield Check(Outcome.WORKS, "Prometheus", f"the daemon serves {status.daemon.metrics_url}")
    elif address:
        try:
            with listen(*address) as listener:
                yield Check(Outcome.WORKS, "Prometheus", f"can serve {metrics_url(listener)}")
        except GpumondError as error:
            yield Check(Outcome.BROKEN, "Prometheus", str(error))


def _check_viewer() -> Check:
    worked, output = _probe(_VIEWER_PROBE)
    if worked:
        tab = "with the gpumond tab"
        if not entry_points(group="tensorboard_plugins", name="gpumond"):
            tab = "without the gpumond tab, which comes with `pip install`"
        return Check(Outcome.WORKS, "TensorBoard", f"version {output}, {tab}")
    fix = "pip install --upgrade tensorboard. Logging works without the viewer."
    return Check(Outcome.LIMITED, "TensorBoard", f"the viewer does not start: {output}", fix)


def _check_torch() -> Check:
    worked, output = _probe(_TORCH_PROBE)
    fix = "Install a CUDA build of torch. Without one, the timer records host time and RSS."
    if not worked:
        return Check(Outcome.LIMITED, "PyTorch", f"cannot be imported: {output}", fix)
    version, _, devices = output.rpartition(" ")
    if devices == "0":
        return Check(Outcome.LIMITED, "PyTorch", f"version {version} sees no CUDA device", fix)
    return Check(Outcome.WORKS, "PyTorch", f"version {version}, CUDA devices: {devices}")


def _probe(code: str) -> tuple[bool, str]:
    """Run `code` in another interpreter: whether it worked, and its last line."""
    try:
        done = subprocess.run(
            [sys.executable, "-c", code],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return False, f"no answer in {exact_seconds(_PROBE_TIMEOUT_S)}"
    lines = (done.stderr if done.returncode else done.stdout).strip().splitlines()
    return done.returncode == 0, lines[-1] if lines else f"exit status {done.returncode}"
