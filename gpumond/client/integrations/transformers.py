"""For the Hugging Face Trainer: `Trainer(callbacks=[TimerCallback()])`."""

import functools
import inspect
import traceback
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from gpumond.client.integrations.batches import batch_size_of, samples_in
from gpumond.client.integrations.loop import Loop
from gpumond.client.integrations.passes import time_backward, watch_passes
from gpumond.client.patches import Patches
from gpumond.client.timer import Timer
from gpumond.client.timer import timer as shared_timer

if TYPE_CHECKING:
    TrainerCallback = object
else:
    from transformers import TrainerCallback

__all__ = ["TimerCallback"]

Method = Callable[..., Any]


class TimerCallback(TrainerCallback):
    """Times data, forward, backward and optimizer, with evaluation and saving as phases.

    The Trainer has no callbacks around a fetch, a forward pass, an evaluation or a save. So for as
    long as it trains, its methods for those are wrapped. The model is not touched.
    """

    def __init__(self, timer: Timer | None = None) -> None:
        self.loop = Loop(timer or shared_timer)
        self._patches = Patches()
        self._sees_fetches = self._sees_epochs = False
        self._tokens_seen = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._patches.close()
        self.loop.begin()
        self._tokens_seen = getattr(state, "num_input_tokens_seen", 0)
        trainer = _calling_trainer(state)
        self._sees_fetches = hasattr(trainer, "get_batch_samples")  # from transformers 4.46
        self._sees_epochs = hasattr(trainer, "_run_epoch")
        if trainer is not None:
            _Methods(trainer, self.loop, self._stop).wrap(self._patches)
            watch_passes(self.loop, self._patches)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.loop.end_step()
        self._stop(None)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._sees_epochs:
            self.loop.await_batch(state.global_step)

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.loop.end_step()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.loop.got_batch(state.global_step)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.loop.begin_section("optimizer")

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.loop.end_section("optimizer")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        before, self._tokens_seen = self._tokens_seen, getattr(state, "num_input_tokens_seen", 0)
        tokens = self._tokens_seen - before  # of all ranks, and the report adds the ranks up
        self.loop.count("tokens", lambda: tokens / args.world_size)
        self.loop.complete_step()  # it goes on: logging reads the loss, and waits for it
        if not self._sees_fetches:
            self.loop.await_batch(state.global_step)

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if self.loop.phase == "eval":
            self.loop.complete_step()
            self.loop.await_batch()

    def _stop(self, error: BaseException | None) -> None:
        self._patches.close()
        self.loop.abandon(error)


def _calling_trainer(state: Any) -> Any:
    """A callback is not given its Trainer."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if hasattr(owner, "callback_handler") and getattr(owner, "state", None) is state:
                return owner
    return None


class _Methods:
    """What is done around each of a Trainer's methods."""

    def __init__(
        self, trainer: Any, loop: Loop, stop: Callable[[BaseException | None], None]
    ) -> None:
        self._trainer = trainer
        self._loop = loop
        self._stop = stop

    def wrap(self, patches: Patches) -> None:
        evaluation, saving = (functools.partial(self._phase, label) for label in ("eval", "save"))
        methods: dict[str, Method] = {
            "_run_epoch": self._epoch,
            "get_batch_samples": self._fetch,
            "training_step": self._training_step,
            "evaluate": evaluation,
            "predict": evaluation,
            "evaluation_loop": functools.partial(evaluation, self._evaluation_loop),
            "prediction_step": self._prediction_step,
            "_save_checkpoint": saving,
            "save_model": saving,
        }
        for name, around in methods.items():
            patches.wrap(self._trainer, name, around)
        accelerator = getattr(self._trainer, "accelerator", None)
        patches.wrap(accelerator, "backward", functools.partial(time_backward, self._loop))

    def _epoch(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        """No callback tells of an exception. A step that was merely interrupted is not timed."""
        self._loop.await_batch(self._trainer.state.global_step)  # the loader's workers start
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            self._stop(error if isinstance(error, Exception) else None)
            raise

    def _fetch(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        self._loop.await_batch(self._trainer.state.global_step)
        fetched = method(*args, **kwargs)
        if isinstance(fetched, tuple) and isinstance(fetched[0], list) and fetched[0]:
            self._loop.got_batch()
        return fetched

    def _training_step(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        self._loop.got_batch(self._trainer.state.global_step)
        return self._work("train_dataloader", method, args, kwargs)

    def _evaluation_loop(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        self._loop.await_batch()
        output = method(*args, **kwargs)
        self._loop.end_step()
        return output

    def _prediction_step(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        if self._loop.phase != "eval" or self._loop.is_working:
            return method(*args, **kwargs)
        self._loop.got_batch()
        output = self._work("eval_dataloader", method, args, kwargs)
        self._loop.complete_step()
        return output

    def _work(self, loader: str, method: Method, args: Any, kwargs: Any) -> Any:
        batch = args[1] if len(args) > 1 else kwargs.get("inputs")
        self._loop.count("samples", lambda: self._samples_in(batch, loader))
        self._loop.begin_work()
        return _ending_with(self._loop.end_work, method, args, kwargs)

    def _samples_in(self, batch: Any, loader: str) -> int | None:
        full = batch_size_of(getattr(self._trainer.callback_handler, loader))
        if loader == "train_dataloader" and not isinstance(batch, Mapping):
            full = self._trainer.args.train_batch_size  # GRPO hands each step the prompts of many
        return samples_in(batch, full)

    def _phase(self, label: str, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        if self._loop.phase == label:
            return method(*args, **kwargs)
        self._loop.end_step_if_complete()
        self._loop.begin_phase(label)
        return _ending_with(self._loop.end_phase, method, args, kwargs)


def _ending_with(
    end: Callable[[BaseException | None], None], method: Method, args: Any, kwargs: Any
) -> Any:
    try:
        result = method(*args, **kwargs)
    except BaseException as error:
        end(error)
        raise
    end(None)
    return result
