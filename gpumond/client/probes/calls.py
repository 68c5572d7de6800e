"""A stack as plain values, and what its frames say that the thread is doing."""

import threading
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import NamedTuple

from gpumond.client.probes.frames import is_own, outwards
from gpumond.client.process.threads import Frame, owners_in, stack_of
from gpumond.model.locations import Location

_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader")
_COMPILER = ("torch._dynamo.convert_frame", "torch._inductor", "torch.utils.cpp_extension")
_LAUNCHERS = ("torch.distributed.launcher", "deepspeed.launcher", "accelerate.commands")
_RENDEZVOUS = ("init_process_group", "new_group", "_new_process_group_helper")
_C10D = "torch.distributed.distributed_c10d"
_REGIONS = {
    "torch.serialization": "save",
    "torch.autograd": "backward",
    "torch.optim": "optimizer",
    "torch.nn.modules": "forward",
}


class Call(NamedTuple):
    """A frame, without its variables, which must not be kept alive."""

    module: str
    code: CodeType
    line: int
    instruction: int
    is_own: bool

    @property
    def location(self) -> Location:
        return Location(self.code.co_filename, self.line, self.code.co_name)


class Calls(tuple[Call, ...]):
    """Innermost first."""

    @classmethod
    def of(cls, frames: Iterable[tuple[FrameType | Frame, int | None]]) -> "Calls":
        """Takes each frame with its line."""
        return cls(
            Call(str(f.f_globals.get("__name__")), f.f_code, line or 0, f.f_lasti, is_own(f))
            for f, line in frames
        )

    @classmethod
    def from_frame(cls, frame: FrameType | None) -> "Calls":
        return cls.of((each, each.f_lineno) for each in outwards(frame))

    def is_in(self, *modules: str) -> bool:
        return any(call.module.startswith(modules) for call in self)

    @property
    def own_location(self) -> Location | None:
        return next((call.location for call in self if call.is_own), None)

    @property
    def library_call(self) -> str | None:
        """The function that the user's innermost line has called, where that is Python's."""
        called = None
        for call in self:
            if call.is_own:
                return called
            if not call.module.startswith("gpumond") and call.code.co_name != "wrapper":
                called = call.code.co_name
        return None

    @property
    def is_fetching(self) -> bool:
        """From a DataLoader, or from whatever `steps()` goes through."""
        in_steps = any(call.module == "gpumond.client.record.steps" for call in self)
        return in_steps or self.is_in(*_LOADERS)

    @property
    def is_compiling(self) -> bool:
        return self.is_in(*_COMPILER)

    @property
    def is_launching(self) -> bool:
        is_joining = any(
            (call.module, call.code.co_name) == ("torch.multiprocessing.spawn", "join")
            for call in self
        )
        return is_joining or self.is_in(*_LAUNCHERS)

    @property
    def is_in_rendezvous(self) -> bool:
        return any(call.module == _C10D and call.code.co_name in _RENDEZVOUS for call in self)

    @property
    def is_in_collective(self) -> bool:
        return self.is_in(_C10D, "torch.distributed.utils")

    @property
    def region(self) -> str | None:
        """What hooks would have called it, had they timed this step."""
        if self.is_fetching:
            return "data"
        return next((name for module, name in _REGIONS.items() if self.is_in(module)), None)


def calls_of(thread: int) -> Calls:
    return Calls.of((frame, frame.f_lineno) for frame in stack_of(thread))


def batches_taken(thread: int) -> int | None:
    """From the DataLoader that a thread waits for. A slow loader is nearly always waited for."""
    fetches = {call.code for call in calls_of(thread) if call.module.startswith(_LOADERS)}
    iterators = owners_in(thread, {code for code in fetches if code.co_name == "__next__"})
    return getattr(iterators[0], "_num_yielded", None) if iterators else None


def program_threads() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if not thread.name.startswith("gpumond-")]
