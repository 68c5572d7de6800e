"""Timing every operator that torch dispatches."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

from gpumond.client.cuda.torch_calls import dispatch_mode, in_backward, is_tracing
from gpumond.client.profile.base import Profile, unlogged_session
from gpumond.client.session import Session
from gpumond.model.region_stats import path_part


@functools.cache
def _path(direction: str, operator: Any) -> str:
    name = str(getattr(operator, "overloadpacket", operator))
    return f"{direction}/{path_part(name.removeprefix('aten.'))}"


class _OpProfile(Profile):
    def __init__(self, session: Session) -> None:
        super().__init__(session, ranked=True)
        self._outside_backward = "forward"
        self._pid = os.getpid()

    def before_optimizer(self, *_: object) -> None:
        if not is_tracing():
            self._outside_backward = "optimizer"

    def after_optimizer(self, *_: object) -> None:
        if not is_tracing():
            self._outside_backward = "forward"

    def run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        path = _path("backward" if in_backward() else self._outside_backward, operator)
        # record_function's markers do no work, and a forked loader worker inherits the mode.
        if "/profiler." in path or os.getpid() != self._pid:
            return operator(*args, **kwargs)
        start = self._recorder.begin(self._node(path, None), None)
        try:
            return operator(*args, **kwargs)
        finally:
            self._recorder.end(start)


@contextlib.contextmanager
def profile_ops() -> Iterator[Profile]:
    """Time each operator of this thread and its backward passes. No model is needed."""
    from torch.optim.optimizer import (
        register_optimizer_step_post_hook,
        register_optimizer_step_pre_hook,
    )

    with unlogged_session() as session:
        profile = _OpProfile(session)
        with (
            register_optimizer_step_pre_hook(profile.before_optimizer),
            register_optimizer_step_post_hook(profile.after_optimizer),
            dispatch_mode(profile.run),
        ):
            yield profile
