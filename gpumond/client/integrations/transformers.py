"""For the Hugging Face Trainer: `Trainer(callbacks=[TimerCallback()])`."""

import contextlib
import weakref
from typing import TYPE_CHECKING, Any

from gpumond.client.cuda.torch_calls import after_backward, is_tracing, tensors_in
from gpumond.client.integrations.loop import Loop
from gpumond.client.timer import Timer
from gpumond.client.timer import timer as shared_timer

if TYPE_CHECKING:
    TrainerCallback = object
else:
    from transformers import TrainerCallback

__all__ = ["TimerCallback"]

_hooked: "weakref.WeakKeyDictionary[Any, TimerCallback]" = weakref.WeakKeyDictionary()
"""The Trainer does not tell of an exception, so the next run on a model clears up the last."""


class TimerCallback(TrainerCallback):
    """Times data, forward, backward and optimizer, with evaluation and saving as phases.

    The Trainer has no callbacks around a fetch, a forward or a save. Hooks on the model find the
    forward, and after each step the control flags tell what the Trainer will do next.
    """

    def __init__(self, timer: Timer | None = None) -> None:
        self._loop = Loop(timer or shared_timer)
        self._hooks = contextlib.ExitStack()
        self._in_epoch = False

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        _hooked.pop(model, self)._stop()
        _hooked[model] = self
        self._loop.begin()

        # Plain functions, so that a deep copy of the model does not copy the callback.
        def before(module: Any, inputs: Any) -> None:
            if not is_tracing():
                self._before_forward(module)

        def after(module: Any, inputs: Any, output: Any) -> None:
            if not is_tracing():
                self._after_forward(output)

        self._hooks.enter_context(model.register_forward_pre_hook(before))
        self._hooks.enter_context(model.register_forward_hook(after))

    def on_train_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self._loop.end_step()
        _hooked.pop(model, self)._stop()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._in_epoch = True
        self._go_on(state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._in_epoch = False
        self._go_on(state, control)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.end_phase(self._loop.phase or "")  # one that the flags promised in vain
        if self._loop.section != "data":
            self._loop.await_batch(state.global_step)
        self._loop.got_batch()

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._loop.begin_section(None)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._loop.begin_section("optimizer")

    on_optimizer_step = on_substep_end

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not control.should_log:  # logging reads the loss, and that wait belongs to this step
            self._go_on(state, control)

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._loop.section is None:
            self._go_on(state, control)

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if self._loop.phase == "eval":
            self._loop.got_batch()
            self._loop.await_batch()

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.end_phase("eval")
        self._go_on(state, control)

    def on_predict(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.on_evaluate(args, state, control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.end_phase("save")
        self._go_on(state, control)

    def _go_on(self, state: Any, control: Any) -> None:
        """End the step, and begin whatever the Trainer is about to do."""
        loop = self._loop
        if loop.phase is not None or loop.is_within(state.global_step):
            return
        loop.end_step()
        if control.should_evaluate:
            self._begin_evaluation()
        elif control.should_save:
            loop.begin_phase("save")
        elif self._in_epoch:
            loop.await_batch(state.global_step)

    def _begin_evaluation(self) -> None:
        self._loop.begin_phase("eval")
        self._loop.await_batch()

    def _before_forward(self, model: Any) -> None:
        loop = self._loop
        if self._in_epoch and not model.training and loop.phase is None:
            if loop.section == "data":
                loop.end_step()
            self._begin_evaluation()  # one that no flag announced, or a second data set's
        if self._in_epoch or loop.phase is not None:
            loop.got_batch()
            loop.begin_section("forward")

    def _after_forward(self, output: Any) -> None:
        if self._loop.section != "forward":
            return
        loss = next((t for t in tensors_in(output) if t.grad_fn is not None), None)
        self._loop.begin_section(None if loss is None else "backward")
        if loss is not None:
            loss.register_hook(lambda _: after_backward(lambda: self._loop.end_section("backward")))

    def _stop(self) -> None:
        self._hooks.close()
        self._loop.abandon(None)
        self._in_epoch = False
