"""Folding a thread's frames into a `Stack`: the user's lines, the library beneath, the activity."""

import functools
import itertools
from collections.abc import Sequence
from types import CodeType

from gpumond.client.probes.bytecode import called_at, is_entering
from gpumond.client.probes.frames import is_own, package_of
from gpumond.client.process.threads import Frame
from gpumond.model.locations import Location
from gpumond.model.probes import Activity, Stack

_OWN_FRAMES_KEPT = 4  # at each end
_STACKS_KNOWN = 2048
_LOADER = "torch.utils.data.dataloader"
_STARTS_OR_ENDS_WORKERS = ("__iter__", "_get_iterator", "_shutdown_workers")
_CLOSURES = ("closure", "_wrap_closure", "training_step")  # the optimizer calls a whole step
_ACTIVITIES: tuple[tuple[str, Activity], ...] = (
    ("torch.autograd", "backward"),
    ("torch.optim", "optimizer"),
    ("torch.amp.grad_scaler", "optimizer"),
    ("torch.cuda.amp.grad_scaler", "optimizer"),
    ("torch.nn.utils.clip_grad", "optimizer"),
    ("torch.distributed.distributed_c10d", "collective"),
    ("torch.distributed.c10d_logger", "collective"),
)
_OVERRIDING: tuple[Activity, ...] = ("loader_start", "data", "compile")
_NOT_BACKWARD = ("grad_mode", "profiler", "anomaly_mode", "function")  # of torch.autograd
_FORWARD_AT_LAST = ("torch.nn.functional", "torch._dynamo.eval_frame")


class Folder:
    """A loop comes back to the same stacks, so each is folded once."""

    def __init__(self) -> None:
        self._known: dict[object, tuple[Stack, list[CodeType]]] = {}

    def fold(self, frames: Sequence[Frame]) -> Stack:
        """With neither scope nor region nor queue."""
        key = tuple([(id(frame.f_code), frame.f_lasti) for frame in frames])
        if key not in self._known:
            if len(self._known) == _STACKS_KNOWN:
                self._known.clear()
            codes = [frame.f_code for frame in frames]  # kept, so that their ids stay theirs
            self._known[key] = _folded(at_work(frames)), codes
        return self._known[key][0]


def at_work(frames: Sequence[Frame]) -> Sequence[Frame]:
    """Without a function that has yet to begin: the thread only let go of the GIL there."""
    is_new = len(frames) > 1 and is_entering(frames[0].f_code, frames[0].f_lasti)
    return frames[1:] if is_new else frames


def _folded(frames: Sequence[Frame]) -> Stack:
    # A lambda or a comprehension is on the line of the function that holds it.
    lines = itertools.groupby(
        map(_location_of, filter(is_own, frames)), lambda at: (at.file, at.line)
    )
    own = [list(same)[-1] for _, same in lines]
    beneath = itertools.takewhile(lambda frame: not is_own(frame), frames)
    library = [name for name in map(_name_of, beneath) if not name.startswith("gpumond.")] or [""]
    if len(own) > 2 * _OWN_FRAMES_KEPT:
        del own[_OWN_FRAMES_KEPT:-_OWN_FRAMES_KEPT]
    is_ours = _name_of(frames[0]).startswith("gpumond.")
    return Stack(
        scope="outside",
        region="",
        activity=_activity_in(frames),
        is_queue_empty=None,
        own=tuple(own),
        library=library[-1],
        innermost="gpumond" if is_ours else library[0],
        call="" if is_ours else called_at(frames[0].f_code, frames[0].f_lasti),
    )


def _location_of(frame: Frame) -> Location:
    """A loop's jump back may have no line, and then takes the last before it."""
    code = frame.f_code
    lines = [line for start, _, line in code.co_lines() if start <= frame.f_lasti and line]
    return Location(code.co_filename, lines[-1] if lines else code.co_firstlineno, code.co_name)


def fold_worker(frames: Sequence[tuple[Location, bool]]) -> Stack:
    """`frames` are innermost first, each with whether it is the user's own."""
    own = [location for location, is_users in frames if is_users]
    beneath = [location for location, _ in itertools.takewhile(lambda each: not each[1], frames)]
    names = [f"{package_of(each.file)}.{each.function}" for each in beneath] or [""]
    return Stack("worker", "", "data", None, tuple(own[:_OWN_FRAMES_KEPT]), names[-1], names[0])


def module_of(frame: Frame) -> str:
    is_graph = frame.f_code.co_filename.startswith("<eval_with_key")  # which has no module
    return "torch.fx.graph_module" if is_graph else str(frame.f_globals.get("__name__", ""))


def _name_of(frame: Frame) -> str:
    return f"{module_of(frame)}.{frame.f_code.co_name}"


def _activity_in(frames: Sequence[Frame]) -> Activity:
    """A transform is a module, and the compiler runs the model, so those two go first."""
    found = [_activity_of(module_of(frame), frame.f_code.co_name) for frame in frames]
    for activity in _OVERRIDING:
        if activity in found:
            return activity
    innermost: Activity = next(filter(None, found), "other")
    if innermost == "other" and any(module_of(frame) in _FORWARD_AT_LAST for frame in frames):
        return "forward"
    return innermost


@functools.lru_cache(maxsize=8192)
def _activity_of(module: str, function: str) -> Activity | None:
    if module == _LOADER:
        return "loader_start" if function in _STARTS_OR_ENDS_WORKERS else "data"
    if module == "torch._dynamo.convert_frame":
        return "compile"
    if module == "torch.nn.modules.module" and function == "_call_impl":
        return "forward"
    if function in _CLOSURES:
        return "other"
    if module.rpartition(".")[2] in _NOT_BACKWARD:
        return None
    return next((activity for start, activity in _ACTIVITIES if module.startswith(start)), None)
