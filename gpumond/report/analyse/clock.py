"""Following a process's wall clock, which may be set back."""

from dataclasses import dataclass

from gpumond.model.points import Point

_TOLERANCE_S = 0.1  # a process's start is known to a hundredth of a second


@dataclass(slots=True)
class WallClock:
    """The times of the entries that a process logged for one GPU, in the order of logging."""

    last: float  # of the last entry; at first, of the start of the process
    highest: float = 0.0
    set_back_s: float = 0.0  # in all, and at least

    def add(self, wall_time: float, value: object) -> None:
        if wall_time < self.last - _TOLERANCE_S:
            # A point's times count back from its entry's, and it began about when the last ended.
            began = value.steps.began if isinstance(value, Point) and value.steps else wall_time
            self.set_back_s += self.last - began
        self.last, self.highest = wall_time, max(self.highest, wall_time)
