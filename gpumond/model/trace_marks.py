"""The names of the events that a capture adds to torch's trace."""

from gpumond.model.locations import Location

STEP_PREFIX = "ProfilerStep#"  # torch's own, so that other tools find the steps too
LINE_PREFIX = "line "


def line_mark(location: Location | None) -> str:
    """From this event on, the thread is on that line of the user's code, or on none."""
    if location is None:
        return f"{LINE_PREFIX}(0): "
    return f"{LINE_PREFIX}{location.file}({location.line}): {location.function}"
