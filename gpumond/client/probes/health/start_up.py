"""Where a program stands before its first region, when there is no sampler yet."""

from gpumond.client.probes.stacks import Folder
from gpumond.client.process.threads import stack_of
from gpumond.model.probes import Stack, Stacks, StackTime, add_time, folded

_STACKS_HELD = 128
_STACKS_LOGGED = 16


class StartUp:
    """Each look of the watchdog is a sample, which is enough for a start-up of minutes."""

    def __init__(self, now: float) -> None:
        self._folder = Folder()
        self._stacks: Stacks = {}
        self._looked_at = now

    def look(self, thread: int, now: float) -> None:
        before, self._looked_at = self._looked_at, now
        if frames := stack_of(thread):
            line = self._folder.fold(frames).own[:1]  # so that one line's samples stay together
            stack = Stack("start", "", "other", None, line)
            add_time(self._stacks, stack, StackTime(1, (now - before) * 1e3))
        if len(self._stacks) > 2 * _STACKS_HELD:
            self._stacks = folded(self._stacks, _STACKS_HELD)

    def stacks(self) -> Stacks:
        """Any thread may ask."""
        return folded(self._stacks.copy(), _STACKS_LOGGED)
