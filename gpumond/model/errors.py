"""The errors that gpumond raises. Each message is one line, written for the user."""


class GpumondError(Exception):
    """Something that was asked for cannot be done."""


class SettingError(GpumondError, ValueError):
    """A flag, variable or argument has a value that cannot be used."""


class DriverError(GpumondError):
    """The NVIDIA driver cannot be reached."""
