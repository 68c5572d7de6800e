"""For Lightning: `Trainer(callbacks=[TimerCallback()])`."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpumond.client.cuda.torch_calls import is_tracing
from gpumond.client.integrations.loop import Loop
from gpumond.client.timer import Timer
from gpumond.client.timer import timer as shared_timer

__all__ = ["TimerCallback"]

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_EVALUATION_FETCHES = ("val_next", "test_next", "predict_next")
_MODEL_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def _callback_classes() -> tuple[type, ...]:
    """Lightning comes as two packages, and each accepts only its own Callback."""
    names = [name for name in _PACKAGES if importlib.util.find_spec(name.partition(".")[0])]
    if not names:
        raise ImportError("This callback needs Lightning. Run: pip install lightning")
    return tuple(importlib.import_module(name).Callback for name in names)


if TYPE_CHECKING:
    _Callback = object
else:
    _Callback = type("_Callback", _callback_classes(), {})


class TimerCallback(_Callback):
    """Times data, forward, backward and optimizer, with evaluation and saving as phases."""

    def __init__(self, timer: Timer | None = None) -> None:
        self._timer = timer or shared_timer
        self._loop = Loop(self._timer)
        self._profiler: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._timer,)

    def setup(self, trainer: Any, *_: Any, **__: Any) -> None:
        """No callback marks a fetch or a save, but the trainer tells its profiler of both."""
        self.teardown()
        self._loop.begin()
        profiler = self._profiler = trainer.profiler
        profiler.start = _Listener(profiler.start, lambda name: self._began(trainer, name))
        profiler.stop = _Listener(profiler.stop, self._ended)

    def teardown(self, *_: Any, **__: Any) -> None:
        if self._profiler is not None:
            self._profiler.start = self._profiler.start.original
            self._profiler.stop = self._profiler.stop.original
            self._profiler = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._loop.abandon(exception)
        self.teardown()

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._loop.got_batch()

    def on_before_backward(self, *_: Any) -> None:
        self._loop.begin_section("backward")

    def on_after_backward(self, *_: Any) -> None:
        self._loop.end_section("backward")

    def on_before_optimizer_step(self, *_: Any) -> None:
        self._loop.begin_section("optimizer")

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._loop.begin_section(None)

    def on_train_epoch_end(self, *_: Any) -> None:
        self._loop.end_step()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._loop.begin_phase("sanity_check" if trainer.sanity_checking else "eval")

    def on_test_start(self, *_: Any) -> None:
        self._loop.begin_phase("test")

    def on_predict_start(self, *_: Any) -> None:
        self._loop.begin_phase("predict")

    def on_validation_end(self, *_: Any) -> None:
        self._loop.end_phase(self._loop.phase or "")

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        self._loop.got_batch()

    on_test_end = on_predict_end = on_validation_end
    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def _began(self, trainer: Any, action: str) -> None:
        if action == "train_dataloader_next":
            self._loop.await_batch(trainer.global_step)
        elif action in _EVALUATION_FETCHES and self._loop.phase:
            self._loop.await_batch()
        elif action in _MODEL_STEPS:
            self._loop.begin_section("forward")
        elif action == "save_checkpoint":
            self._loop.begin_phase("save")

    def _ended(self, action: str) -> None:
        if action in _MODEL_STEPS:
            self._loop.end_section("forward")
        elif action == "optimizer_step":
            self._loop.end_section("optimizer")
        elif action == "save_checkpoint":
            self._loop.end_phase("save")


class _Listener:
    """Stands in for a profiler's `start` or `stop`."""

    def __init__(self, original: Callable[[str], None], listen: Callable[[str], None]) -> None:
        self.original = original
        self._listen = listen

    def __call__(self, action_name: str) -> None:
        if not is_tracing():
            self._listen(action_name.rpartition(".")[2])
        self.original(action_name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A trainer may be pickled with its profiler, and without us."""
        return functools.partial, (self.original,)
