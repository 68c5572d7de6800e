"""The daemon's settings. Flags override the environment, which overrides the file."""

import codecs
import contextlib
import difflib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpumond.daemon import parsers
from gpumond.daemon.selection import Selection, parse_selection
from gpumond.logs.layout import DEFAULT_LOGDIR, resolve_logdir
from gpumond.model.alerts import ALERTS
from gpumond.model.errors import SettingError
from gpumond.model.printing.text import printable

SOURCES = ("auto", "nvml", "smi")

_MAY_BE_SECRET = re.compile("hook|://", re.IGNORECASE)  # a webhook's URL is its password


@dataclass(frozen=True)
class DaemonSettings:
    logdir: Path | None
    gpus: Selection = None
    interval_s: float = 5.0
    source: str = "auto"
    gpm: bool = True
    duration_s: float | None = None
    console: bool = False
    detach: bool = False
    wait: bool = False
    keep_s: float | None = None
    max_bytes: int | None = None
    share_jobs: bool = False
    prometheus: tuple[str, int] | None = None
    dcgm_names: bool = False
    webhook: str | None = field(default=None, repr=False)
    alerts: tuple[str, ...] = ALERTS
    alert_hold_s: float = 60.0
    alert_thermal_percent: float = 10.0
    alert_memory_percent: float = 95.0
    alert_idle_s: float = 1800.0
    alert_idle_bytes: int = 1 << 30
    alert_ignored_xids: frozenset[int] = frozenset()


def _parse_source(value: object) -> str:
    source = str(value).strip().lower()
    if source not in SOURCES:
        raise ValueError(f"is not a source. Choose from {', '.join(SOURCES)}")
    return source


def _parse_logdir(value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("is not a path")
    return resolve_logdir(value)


def _parse_alerts(value: object) -> tuple[str, ...]:
    with contextlib.suppress(ValueError):
        return ALERTS if parsers.parse_switch(value) else ()
    names = {word.replace("-", "_") for word in parsers.parse_words(value)}
    if not names <= {*ALERTS, "all"}:
        raise ValueError(f"is not a list of alerts. Choose from all, none, {', '.join(ALERTS)}")
    return tuple(name for name in ALERTS if names & {name, "all"})


# The name that users know, the field that it sets, and its parser.
_KEYS: Mapping[str, tuple[str, Callable[[object], Any]]] = {
    "logdir": ("logdir", _parse_logdir),
    "gpus": ("gpus", parse_selection),
    "interval": ("interval_s", parsers.parse_interval),
    "source": ("source", _parse_source),
    "gpm": ("gpm", parsers.parse_switch),
    "duration": ("duration_s", parsers.parse_duration),
    "console": ("console", parsers.parse_switch),
    "detach": ("detach", parsers.parse_switch),
    "wait": ("wait", parsers.parse_switch),
    "keep": ("keep_s", parsers.parse_age),
    "max_size": ("max_bytes", parsers.parse_size),
    "share_jobs": ("share_jobs", parsers.parse_switch),
    "prometheus": ("prometheus", parsers.parse_address),
    "dcgm_names": ("dcgm_names", parsers.parse_switch),
    "webhook": ("webhook", parsers.parse_url),
    "alerts": ("alerts", _parse_alerts),
    "alert_hold": ("alert_hold_s", parsers.parse_delay),
    "alert_thermal_percent": ("alert_thermal_percent", parsers.parse_percent),
    "alert_memory_percent": ("alert_memory_percent", parsers.parse_percent),
    "alert_idle_time": ("alert_idle_s", parsers.parse_duration),
    "alert_idle_memory": ("alert_idle_bytes", parsers.parse_size),
    "alert_ignored_xids": ("alert_ignored_xids", parsers.parse_codes),
}


@dataclass(frozen=True)
class RawSetting:
    """A setting as the user gave it, and how to refer to it in an error."""

    key: str
    value: object
    label: str

    def __str__(self) -> str:
        is_secret = self.key == "webhook" or _MAY_BE_SECRET.search(str(self.value))
        return self.label.removesuffix(" =") if is_secret else f"{self.label} {self.value!r}"


def parse_settings(*layers: Iterable[RawSetting]) -> DaemonSettings:
    """Parse and merge the layers. Later ones override earlier ones."""
    fields: dict[str, Any] = {}
    layers = ([RawSetting("logdir", DEFAULT_LOGDIR, "logdir")], *layers)
    for raw in {raw.key: raw for layer in layers for raw in layer}.values():
        name, parse = _KEYS[raw.key]
        try:
            fields[name] = parse(raw.value)
        except SettingError:
            raise
        except ValueError as error:
            raise SettingError(f"{raw} {error}.") from None
    return DaemonSettings(**fields)


def load_settings(flags: Mapping[str, object], config: str | None = None) -> DaemonSettings:
    """For the command line. Flags that were not given are None."""
    settings = parse_settings(_from_everywhere(flags, config))
    if settings.dcgm_names and not settings.prometheus:
        raise SettingError("--dcgm-names needs a port. Add --prometheus 9400, or --no-dcgm-names.")
    return settings


def load_logdir(flag: str | None, config: str | None = None) -> Path:
    """Parses only the log directory, so that another bad setting cannot break `stop`."""
    raw_settings = _from_everywhere({"logdir": flag}, config)
    logdir = parse_settings(raw for raw in raw_settings if raw.key == "logdir").logdir
    assert logdir
    return logdir


def _from_everywhere(flags: Mapping[str, object], config: str | None) -> Iterator[RawSetting]:
    if config := config or os.environ.get("GPUMOND_CONFIG"):
        yield from from_file(config)
    yield from from_environment(*_KEYS)
    yield from from_flags(flags)


def from_flags(flags: Mapping[str, object]) -> Iterator[RawSetting]:
    return (RawSetting(k, v, "--" + k.replace("_", "-")) for k, v in flags.items() if v is not None)


def from_environment(*keys: str) -> Iterator[RawSetting]:
    for key in keys:
        name = "GPUMOND_" + key.upper()
        if value := os.environ.get(name):
            yield RawSetting(key, value, name)


def from_file(config: str) -> Iterator[RawSetting]:
    path = Path(os.path.expanduser(config))
    seen = set()
    for written, value in _read_toml(path).items():
        key = written.lower().replace("-", "_")
        if key not in _KEYS or isinstance(value, dict):
            raise SettingError(f"{path}: {_not_a_setting(written, value)}")
        if key in seen:
            raise SettingError(f"{path}: {key} is set twice. Remove one.")
        seen.add(key)
        if key == "logdir" and isinstance(value, str) and value.strip():
            value = os.path.join(path.parent, os.path.expanduser(value))
        yield RawSetting(key, value, f"{path}: {written} =")


def _not_a_setting(key: str, value: object) -> str:
    if isinstance(value, dict):
        return f"[{printable(key)}] is not a section of ours. Settings go at the top level."
    nearest = difflib.get_close_matches(key.lower(), _KEYS, n=1, cutoff=0.5)
    advice = f"Did you mean {nearest[0]!r}?" if nearest else f"There are: {', '.join(_KEYS)}."
    return f"there is no setting {key!r}. {advice}"


def _read_toml(path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # from PowerShell
        text = data.decode("utf-16" if wide else "utf-8-sig")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror}. Change --config.") from None
    except UnicodeDecodeError:
        raise SettingError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        at = re.search(r"at line (\d+)", str(error))
        line = "".join(text.splitlines()[int(at[1]) - 1 :][:1]) if at else ""
        quoted = f": {line[:80]!r}" if line and not _MAY_BE_SECRET.search(line) else ""
        hint = 'Each line goes like keep = "90d", with text in quotes'
        raise SettingError(f"{path} is not valid TOML: {error}{quoted}. {hint}.") from None
