"""For Lightning: `Trainer(callbacks=[TimerCallback()])`."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpumond.client.cuda.torch_calls import is_tracing
from gpumond.client.integrations.accumulation import HandAccumulation
from gpumond.client.integrations.batches import batch_size_of, samples_in
from gpumond.client.integrations.loop import Loop
from gpumond.client.integrations.passes import watch_passes
from gpumond.client.patches import Patches
from gpumond.client.timer import Timer
from gpumond.client.timer import timer as shared_timer

__all__ = ["TimerCallback"]

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_LOADERS = {None: "train_dataloader", "test": "test_dataloaders", "predict": "predict_dataloaders"}

# What the trainer tells its profiler. An epoch begins by starting the loader's workers.
_TRAINING_FETCHES = ("run_training_epoch", "train_dataloader_next")
_EVALUATION_FETCHES = ("val_next", "test_next", "predict_next")
_MODEL_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_ACTIONS = {
    *_TRAINING_FETCHES, *_EVALUATION_FETCHES, *_MODEL_STEPS,
    "optimizer_step", "on_validation_model_zero_grad", "save_checkpoint",
}  # fmt: skip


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
        self.loop = Loop(timer or shared_timer)
        self._runs: list[Patches] = []  # more than one while a hook of `fit` calls `test`
        self._accumulation = HandAccumulation()
        self._step_at_batch = 0
        self._awaits_first_work = False  # of a step
        self._fetches_in_batch = 0
        self._phases_that_fetch: set[str | None] = set()  # whose steps take `dataloader_iter`

    def setup(self, trainer: Any, pl_module: Any = None, stage: str = "fit") -> None:
        """No callback marks a fetch or a save, but the trainer tells its profiler of both."""
        if stage == "fit":
            while self._runs:
                self.teardown()
            self.loop.begin()
            self._accumulation = HandAccumulation()
        self._phases_that_fetch.clear()
        patches, profiler = Patches(), trainer.profiler
        if not self._runs or not hasattr(profiler.start, "around"):
            patches.wrap(profiler, "start", functools.partial(self._hear, trainer, True))
            patches.wrap(profiler, "stop", functools.partial(self._hear, trainer, False))
        if stage == "fit":
            watch_passes(self.loop, patches)
        self._runs.append(patches)

    def teardown(self, *_: Any, **__: Any) -> None:
        self._end_phase("tune")
        if self._runs:
            self._runs.pop().close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.loop.abandon(exception)
        self.teardown()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any) -> None:
        self._end_phase("eval")
        self._step_at_batch = trainer.global_step
        self._awaits_first_work = not self.loop.has_unused_gradients
        self._got_batch(trainer, batch)
        if not pl_module.automatic_optimization:
            self._accumulation.begin_batch(trainer.optimizers)

    def on_before_backward(self, *_: Any) -> None:
        self.loop.begin_section("backward")

    def on_after_backward(self, *_: Any) -> None:
        self.loop.end_section("backward")

    def on_before_optimizer_step(self, *_: Any) -> None:
        self.loop.begin_section("optimizer")

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, _: Any, batch: Any, *__: Any
    ) -> None:
        self._awaits_first_work = False
        self.loop.begin_section(None)
        self._count_own_fetches(trainer, batch)
        goes_on = trainer.global_step == self._step_at_batch
        if not pl_module.automatic_optimization:
            goes_on &= self._accumulation.goes_on(self.loop.has_unused_gradients)
        if not goes_on:
            self.loop.complete_step()

    def on_train_epoch_end(self, *_: Any) -> None:
        if self._awaits_first_work:  # a hook has returned -1
            self.loop.forget_batch()
        self._awaits_first_work = False
        self.loop.end_step()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin_phase("sanity_check" if trainer.sanity_checking else "eval")

    def on_test_start(self, *_: Any) -> None:
        self._begin_phase("test")

    def on_predict_start(self, *_: Any) -> None:
        self._begin_phase("predict")

    def on_validation_end(self, *_: Any) -> None:
        self.loop.end_phase()

    def on_validation_batch_start(self, trainer: Any, _: Any, batch: Any, *__: Any) -> None:
        self._got_batch(trainer, batch)

    def on_validation_batch_end(self, trainer: Any, _: Any, __: Any, batch: Any, *___: Any) -> None:
        self._count_own_fetches(trainer, batch)
        self.loop.complete_step()

    on_test_end = on_predict_end = on_validation_end
    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def _got_batch(self, trainer: Any, batch: Any) -> None:
        self.loop.got_batch(trainer.global_step)
        self._fetches_in_batch = 0
        if self.loop.phase not in self._phases_that_fetch:
            self.loop.count("samples", lambda: self._samples_in(trainer, batch))

    def _count_own_fetches(self, trainer: Any, batch: Any) -> None:
        """Of the batches that a step has fetched for itself, we are shown the last."""
        if fetches := self._fetches_in_batch:
            self._phases_that_fetch.add(self.loop.phase)
            self.loop.count("samples", lambda: fetches * (self._samples_in(trainer, batch) or 0))

    def _samples_in(self, trainer: Any, batch: Any) -> int | None:
        loader = getattr(trainer, _LOADERS.get(self.loop.phase, "val_dataloaders"))
        return None if batch is None else samples_in(batch, batch_size_of(loader))

    def _begin_phase(self, label: str) -> None:
        if self.loop.phase != label:
            self._end_phase("tune")
            self.loop.begin_phase(label)

    def _end_phase(self, label: str) -> None:
        if self.loop.phase == label:
            self.loop.end_phase()

    def _hear(
        self, trainer: Any, is_start: bool, original: Callable[[str], None], action_name: str
    ) -> None:
        if not is_tracing() and (action := action_name.rpartition(".")[2]) in _ACTIONS:
            if self not in trainer.callbacks:
                self._follow_tuner(is_start, action)
            else:
                self._end_phase("tune")
                (self._began if is_start else self._ended)(trainer, action)
        original(action_name)

    def _follow_tuner(self, is_start: bool, action: str) -> None:
        """A tuner puts the callbacks aside for its trials, and if it fails, for good."""
        if is_start:
            self._begin_phase("tune")
        elif action == "run_training_epoch" and sys.exc_info()[1] is not None:
            self._end_phase("tune")

    def _began(self, trainer: Any, action: str) -> None:
        if action in _TRAINING_FETCHES:
            self._end_phase("eval")  # one that had no batches, and so no hooks
        if action in _TRAINING_FETCHES or (action in _EVALUATION_FETCHES and self.loop.phase):
            self._fetches_in_batch += self.loop.is_working
            self.loop.await_batch(trainer.global_step)
        elif action in _MODEL_STEPS:
            self.loop.begin_work()
        elif action == "save_checkpoint":
            self.loop.begin_phase("save")

    def _ended(self, trainer: Any, action: str) -> None:
        if action in _MODEL_STEPS:
            is_automatic = trainer.lightning_module.automatic_optimization
            self.loop.end_work(None, "backward" if is_automatic else None)
        elif action.endswith("_next") and self.loop.is_working:
            self.loop.end_section("data")
        elif action == "optimizer_step":
            self.loop.end_section("optimizer")
        elif action == "on_validation_model_zero_grad":
            self._begin_phase("eval")  # its loader's workers start before its first hook
        elif action == "run_training_epoch":
            self._end_phase("eval")
        elif action == "save_checkpoint":
            self._end_phase("save")
