"""Passing the hooks' events to the finder, so that no fault of ours reaches the program."""

import functools
from collections.abc import Callable
from threading import get_ident
from typing import Any

from gpumond.client.auto.finder import StepFinder
from gpumond.client.auto.lifting import LiftedHooks
from gpumond.client.auto.marker import Marker
from gpumond.client.auto.optimizers import UpdateWatch
from gpumond.client.auto.skipping import Skipper
from gpumond.client.cuda.torch_calls import (
    frame_hook_setter,
    in_backward,
    never_compile_alone,
    script_as,
)
from gpumond.client.session import Hooks
from gpumond.client.timer import Timer


class Relay(Hooks):
    """It listens to one thread, and to none once the program times itself or a fault occurs."""

    def __init__(self, timer: Timer) -> None:
        self.timer = timer
        self._hooks: list[Callable[..., Any]] = [Relay.tell, Relay.__enter__, Relay.__exit__]
        self._hooks += Relay.hears, Relay.hears_backward, Relay.catch_up, in_backward
        self._hooks += Relay.update_begins, Relay.update_ends
        self._hooks += Skipper.passes_update, Skipper.ends_update
        self._set_frame_hook: Callable[[Any], Any] | None = None
        self.lifted = LiftedHooks()
        self.start_over()

    def start_over(self) -> None:
        """Also in a forked child, whose timer has a new session."""
        self.lifted.put_back()
        self.marker = Marker(self.timer.session)
        self.finder = StepFinder(self.marker)
        self.skipper = Skipper(self.finder, self.marker, self.lifted)
        self.updates = UpdateWatch(self.finder, self.marker, self.skipper)
        self.thread = get_ident()
        self.is_inside = False  # a call or a fetch, within which further ones do not count
        self.is_paused = False  # as it is while a framework's callback does the timing
        self.captured: set[str] | None = None  # the sections so far, while a graph is captured
        self._depth = 0
        self.timer.session.hooks = self

    def catch_up(self) -> None:
        if self.skipper.left and self.thread == get_ident():
            self.tell(self.skipper.stop)

    def finish(self) -> None:
        self.tell(self.skipper.stop)
        self.tell(self.finder.finish)

    def hears(self, section: str) -> bool:
        """Whatever is heard is followed event by event."""
        if self.captured is not None:
            self.captured.add(section)
            return False
        self.catch_up()
        return self.thread == get_ident() and not self.is_paused

    def update_begins(self, optimizer: int) -> None:
        if not self.skipper.passes_update(optimizer) and self.hears("optimizer"):
            self.tell(self.updates.begin, optimizer)

    def update_ends(self, optimizer: int) -> None:
        if not self.skipper.depth:
            if self.hears("optimizer"):
                self.tell(self.updates.end)
        elif self.skipper.ends_update(optimizer):
            self.tell(self.skipper.catch_up)

    def hears_backward(self) -> bool:
        """It is what shows which thread trains. One within another is part of that."""
        if in_backward():
            return False
        if not self.finder.is_training:
            self.thread = get_ident()
        return self.hears("backward")

    def __enter__(self) -> None:
        """Around the program's own work for an event."""
        self._depth += 1
        self.is_inside = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._depth -= 1
        self.is_inside = self._depth > 0
        if isinstance(error, StopIteration):
            self.tell(self.finder.exhausted)
        elif error is not None:
            self.tell(self.marker.end_section, error)

    def tell(self, event: Callable[..., Any], *args: Any) -> Any:
        """torch.compile must not take our code for the program's, so its frame hook is off."""
        set_frame_hook = self._set_frame_hook
        frame_hook = set_frame_hook and set_frame_hook(None)
        try:
            if not self.marker.session.program_times_itself:
                return event(*args)
            self.is_paused = True
        except Exception as error:  # noqa: BLE001
            self.is_paused = True
            self.marker.session.warnings.failed("find the training steps", error)
        finally:
            if set_frame_hook and frame_hook is not None:
                set_frame_hook(frame_hook)
        return None

    def replace(self, owner: Any, name: str, hook: Callable[..., Any]) -> None:
        """For good, under the original's name and signature."""
        self.add_hooks(hook)
        script_as(original := getattr(owner, name), hook)
        setattr(owner, name, functools.update_wrapper(hook, original))

    def add_hooks(self, *hooks: Callable[..., Any]) -> None:
        self._hooks += hooks
        if self._set_frame_hook is not None:
            never_compile_alone(*hooks)

    def hide_from_compiler(self) -> None:
        with self.timer.session.warnings.isolating("keep out of torch.compile's way"):
            self._set_frame_hook = frame_hook_setter()
            never_compile_alone(*self._hooks)
