"""A timer's settings: those given in code, then those of the environment."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict, get_args

from gpumond.client.process.inherit import inherited, pass_to_children
from gpumond.logs.layout import DEFAULT_LOGDIR, resolve_logdir
from gpumond.model.errors import SettingError
from gpumond.model.faults import Faults
from gpumond.model.parsing import parse_seconds
from gpumond.startup.sitecustomize import OFF

MemoryMode = Literal["auto", "always", "off"]
HangAfter = float | Literal["off"] | None


class Options(TypedDict, total=False):
    """The keywords of `Timer()` and `configure()`."""

    logdir: str | os.PathLike[str] | None
    run: str | None
    rank: int | None
    memory: MemoryMode
    exact_peaks: bool
    budget: float | None
    stacks: bool
    hang_after: float | str | None
    enabled: bool


@dataclass(frozen=True)
class Settings:
    logdir: Path | None = None
    run: str | None = None
    rank: int | None = None
    memory: MemoryMode = "auto"
    exact_peaks: bool = False
    budget: float | None = None
    stacks: bool = True


def is_count(value: object, least: int = 0) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def _hang_after(value: object) -> HangAfter:
    """None for a value that is neither a time nor off."""
    if str(value).strip().lower() in OFF:
        return "off"
    seconds = parse_seconds(value)
    return seconds if seconds and seconds > 0 else None


def require_count(name: str, value: object, least: int) -> None:
    if not is_count(value, least):
        raise SettingError(f"{name}={value!r} cannot be used. Give a whole number from {least} up.")


_A_TIME_OR_OFF = 'a time, such as 300 or "5m", or "off"'
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "logdir": (lambda v: v is None or isinstance(v, str | os.PathLike), "a path, or None"),
    "run": (lambda v: v is None or (isinstance(v, str) and bool(v.strip())), "a name, or None"),
    "rank": (lambda v: v is None or is_count(v), "a whole number from 0 up, or None"),
    "memory": (lambda v: v in get_args(MemoryMode), '"auto", "always" or "off"'),
    "exact_peaks": (lambda v: v in (True, False), "True or False"),
    "budget": (
        lambda v: v is None or (isinstance(v, float) and 0 < v < 1),
        "a share between 0 and 1, such as 0.01, or None",
    ),
    "stacks": (lambda v: v in (True, False), "True or False"),
    "hang_after": (lambda v: v is None or _hang_after(v) is not None, _A_TIME_OR_OFF + ", or None"),
    "enabled": (lambda v: v in (True, False), "True or False"),
}


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """`options` with the log directory made absolute. Raises if any cannot be used."""
    for name, value in options.items():
        if name not in _RULES:
            raise TypeError(f"A timer has no setting {name!r}. It has {', '.join(_RULES)}.")
        accepts, expected = _RULES[name]
        if not accepts(value):
            raise SettingError(f"{name}={value!r} cannot be used. Give {expected}.")
    if options.get("logdir") is None:
        return dict(options)
    return {**options, "logdir": resolve_logdir(options["logdir"])}


class Configuration:
    """The options that a timer has been given so far."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = _checked(options)
        self.is_shared = False

    def share_with_children(self) -> None:
        """From now on, take in those of the parent process, and pass all on to children."""
        self.is_shared = True
        self._inherit()

    def update(self, options: Mapping[str, Any]) -> None:
        self.options |= _checked(options)

    def add_defaults(self, options: Mapping[str, Any]) -> None:
        self.options |= {**options, **self.options}

    def is_enabled(self) -> bool:
        self._inherit()
        return bool(self.options.get("enabled", _variable("GPUMOND_ENABLED").lower() not in OFF))

    def names_hang_after(self) -> bool:
        return bool(self.options.get("hang_after") or _variable("GPUMOND_HANG_AFTER"))

    def hang_after(self, faults: Faults) -> HangAfter:
        """Any thread may ask."""
        if (given := self.options.get("hang_after")) is not None:
            return _hang_after(given)
        text = _variable("GPUMOND_HANG_AFTER")
        if text and _hang_after(text) is None:
            faults.begin(text, f"GPUMOND_HANG_AFTER={text!r} is ignored. Give {_A_TIME_OR_OFF}.")
        return _hang_after(text)

    def resolve(self) -> Settings:
        """Fill in what the options leave open, from the parent's and from the environment."""
        self._inherit()
        if "logdir" not in self.options:  # kept, so that a later chdir does not move it
            self.options["logdir"] = resolve_logdir(_variable("GPUMOND_LOGDIR") or DEFAULT_LOGDIR)
        fields = {name: value for name, value in self.options.items() if name != "enabled"}
        fields.pop("hang_after", None)
        fields["run"] = fields.get("run") or _variable("GPUMOND_RUN") or None
        fields.setdefault("stacks", _variable("GPUMOND_STACKS").lower() not in OFF)
        return Settings(**fields)

    def _inherit(self) -> None:
        """A spawned child gets its parent's only after it has imported its script."""
        if self.is_shared:
            self.add_defaults(inherited("options") or {})
            pass_to_children("options", self.options)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()
