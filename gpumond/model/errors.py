"""The errors that gpumond raises. Each message is one line, written for the user."""

from collections.abc import Mapping

from gpumond.model.samples import SOURCE_TITLES


class GpumondError(Exception):
    """Something that was asked for cannot be done."""


class SettingError(GpumondError, ValueError):
    """A flag, variable or argument has a value that cannot be used."""


class DriverError(GpumondError):
    """The NVIDIA driver cannot be reached."""


class NoDriverError(DriverError):
    """No source can read any GPU."""

    def __init__(self, causes: Mapping[str, str]) -> None:
        super().__init__(causes)
        self.causes = causes
        self.why = " ".join(f"{SOURCE_TITLES[kind]}: {cause}." for kind, cause in causes.items())

    def __str__(self) -> str:
        advice = "To see gpumond at work without a GPU, run `gpumond demo`."
        return f"No NVIDIA GPU can be read. {self.why} {advice}"
