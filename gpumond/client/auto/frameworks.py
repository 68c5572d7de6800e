"""Giving a Lightning or Hugging Face Trainer our callback, for as long as it runs."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal

from gpumond.client.auto.relay import Relay

_INTEGRATIONS = "gpumond.client.integrations"

Framework = Literal["lightning", "transformers"]


def hook_lightning(package: str, relay: Relay) -> None:
    """`_run` is where each rank begins, also one that was spawned."""
    _hook(relay, "lightning", sys.modules[package].Trainer, "_run", lambda trainer: trainer)


def hook_transformers(relay: Relay) -> None:
    trainer_class = sys.modules["transformers.trainer"].Trainer
    _hook(relay, "transformers", trainer_class, "train", lambda trainer: trainer.callback_handler)


def _hook(
    relay: Relay, framework: Framework, trainer_class: Any, name: str, holder: Callable[[Any], Any]
) -> None:
    """`holder` gives what has a trainer's list of `callbacks`."""
    original = getattr(trainer_class, name)

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            with relay.timer.session.warnings.isolating(f"time the Trainer of {framework}"):
                stack.enter_context(_attached(relay, framework, holder(self)))
            return original(self, *args, **kwargs)

    relay.replace(trainer_class, name, run)


@contextlib.contextmanager
def _attached(relay: Relay, framework: Framework, holder: Any) -> Iterator[None]:
    if not relay.is_paused and any(map(_is_ours, holder.callbacks)):
        relay.timer.session.claim()
    only_predicts = getattr(getattr(holder, "state", None), "fn", None) == "predict"
    is_inference = only_predicts and not relay.finder.is_training
    relay.catch_up()
    if relay.is_paused or is_inference or not relay.marker.is_on(framework):
        yield
        return
    relay.finish()
    relay.finder.follow_framework(framework)
    callback = _callback(relay, framework)
    holder.callbacks = [*holder.callbacks, callback]
    relay.is_paused = True
    try:
        yield
    finally:
        relay.is_paused = False
        holder.callbacks = [each for each in holder.callbacks if each is not callback]


def _is_ours(callback: object) -> bool:
    return any(each.__module__.startswith(_INTEGRATIONS) for each in type(callback).__mro__)


@functools.cache
def _callback(relay: Relay, framework: Framework) -> Any:
    callback = importlib.import_module(f"{_INTEGRATIONS}.{framework}").TimerCallback(relay.timer)
    callback.loop.is_automatic = True
    return callback
