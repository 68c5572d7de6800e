"""Finding steps, their sections and evaluations in the events of a loop that nobody has marked.

A step lasts until the first fetch or forward pass after its update.
"""

from dataclasses import dataclass
from typing import Any

from gpumond.client.auto.evaluation import Evaluation, Trained
from gpumond.client.auto.marker import Marker
from gpumond.client.auto.models import Model
from gpumond.client.auto.updates import Updates
from gpumond.client.record.marks import Start
from gpumond.model.points import StepSource

_ROUNDS_THAT_MAKE_A_LOOP = 4  # without training; fewer are checks of shapes, or warm-ups


@dataclass(slots=True)
class OpenStep:
    """What has happened in it so far."""

    first_model: Model | None = None
    has_call: bool = False  # since its last fetch
    learns: bool = False  # such a call had gradients
    awaits_backward: bool = False
    samples_counted: bool = False  # by a call, for the next backward pass
    has_gradients: bool = False
    is_complete: bool = False


class StepFinder:
    def __init__(self, marker: Marker) -> None:
        self.step = OpenStep()
        self.dataset: int | None = None  # that the open step has a batch of, by id
        self.updates = Updates()
        self._marker = marker
        self._evaluation = Evaluation()  # the latest
        self._had_batch = False  # the step before
        self._waiting_samples = 0  # of batches that came outside any step

        # What has been learnt of the loop.
        self.source: StepSource | None = None  # what steps go by
        self.is_training = False
        self.backward_passes = 0
        self.has_uneven_steps = False  # some have ended without the update that completes one
        self.trained = Trained()
        self._fetches_first = False  # as opposed to fetching ahead, after a forward pass
        self._rounds = 0  # of inference, until they make a loop

    # Data

    def fetching(self, dataset: int, has_gradients: bool, is_first: bool) -> None:
        marker = self._marker
        self._look_for_updates()
        if is_first:
            self._waiting_samples = 0
        if marker.evaluation is not None and dataset == self._evaluation.dataset:
            self._evaluation.called = []
            return
        if self._is_evaluation(dataset, has_gradients, is_first):
            self._evaluate(dataset)
            return
        if self.source is None:
            return
        marker.end_evaluation()
        if self.step.is_complete or (
            self._fetches_first and self.dataset is None and self.step.has_call
        ):
            marker.cancel_section()  # a forward pass that came to nothing, such as for a sample
        self.has_uneven_steps |= bool(self.updates.in_step) and not self.step.is_complete
        is_over = self.updates.in_step if self.is_training else self.step.has_call
        if is_over or self.step.is_complete or not marker.is_in_step():
            self.next_step()
        if self.dataset is None:  # the step's first fetch
            self._fetches_first = not self.step.has_call
        marker.begin_section("data")

    def fetched(self, dataset: int, samples: int) -> None:
        marker = self._marker
        if marker.section == "data":
            marker.end_section()
            marker.samples += samples
        else:
            self._waiting_samples += samples
        self.dataset = dataset
        self.step.has_call = self.step.learns = False

    def exhausted(self) -> None:
        marker = self._marker
        marker.cancel_section()
        marker.end_evaluation()
        self._waiting_samples, self._evaluation.dataset = 0, None
        if not self.step.has_gradients and self.dataset is None:
            marker.cancel_step()

    def _is_evaluation(self, dataset: int, has_gradients: bool, is_first: bool) -> bool:
        if dataset in self.trained.datasets:
            if is_first and not has_gradients:
                return True
        elif not (self.is_training or (self.source is None and self.updates.has_optimizer)):
            return False
        elif not has_gradients or self.trained.is_switched_to_eval():
            return True
        # The last batch of this data set went through a model, and nothing came of it.
        is_idle = self.step.has_call and not (self.step.learns or self.step.has_gradients)
        return is_idle and dataset == self.dataset and not self.updates.in_step

    # Calls

    def calling(self, model: Model, module: Any, args: Any, has_gradients: bool) -> bool:
        """Whether the forward pass ends with this call. Otherwise it goes on until backward."""
        marker = self._marker
        self._look_for_updates()
        in_training_mode = getattr(module, "training", module is None)
        if in_training_mode and has_gradients and not model.was_trained and module is not None:
            self.trained.add(model, module)
        if marker.section == "forward" and self.is_training:
            return False
        evaluates = not in_training_mode and self._evaluates(model, has_gradients)
        if marker.evaluation is not None:
            if evaluates or not has_gradients:
                self._waiting_samples, self.dataset = 0, None
                self._evaluation.add_call(model)
                return False
            self._end_evaluation_for(model)
        elif not self.is_training:
            if not self.updates.has_optimizer:
                return self._infer(model, args)
            if evaluates and not has_gradients:
                self._evaluate(self.dataset, model)
                return False
        elif evaluates and (self.step.is_complete or marker.step is None or self._is_empty()):
            self._evaluate(None, model)
            return False
        elif evaluates and not (has_gradients or self.step.has_call) and self._is_other_data():
            self._evaluate(self.dataset, model)
            return False
        if not self.is_training and not self._train("optimizer"):
            return False
        follows = self.dataset is None or (has_gradients and not self._fetches_first)
        if (self.step.is_complete and follows) or not marker.is_in_step():
            self.next_step()
        self._note_call(model, args if has_gradients else ())
        model.was_in_step = True
        self.step.learns |= has_gradients
        self.step.awaits_backward |= has_gradients
        return not has_gradients

    def _evaluates(self, model: Model, has_gradients: bool) -> bool:
        """Of a call in eval mode. A teacher has been in steps before, and a fresh copy has not."""
        if has_gradients and self.trained.in_eval_mode:
            return False
        is_copy = self.backward_passes > 0 and not (has_gradients or model.was_in_step)
        return model.was_trained or is_copy or not self.is_training

    def calling_loss(self) -> bool:
        """A module without weights goes on with a forward pass that has had no backward yet."""
        if self.step.awaits_backward and self._marker.section is None:
            self._marker.begin_section("forward")
        return False

    def _infer(self, model: Model, args: Any) -> bool:
        """With no optimizer, a step is a batch, or else a call of the first model."""
        marker, is_first = self._marker, self.step.first_model in (None, model)
        is_new = is_first and self.dataset is None
        if self.source is None:
            self._rounds += is_new or not self.step.has_call
            self.step.first_model, self.step.has_call = self.step.first_model or model, True
            source: StepSource = "calls" if self.dataset is None else "batches"
            if self._rounds < _ROUNDS_THAT_MAKE_A_LOOP or not marker.is_on(source):
                return False
            self.source = source
            self._count_steps(self._rounds - 1)
        if is_new or not marker.is_in_step():
            self.next_step()
        self._note_call(model, args)
        return True

    def _note_call(self, model: Model, args: Any) -> None:
        marker = self._marker
        self.step.first_model, self.step.has_call = self.step.first_model or model, True
        has_loader = self.dataset is not None or self._had_batch
        if args and not (has_loader or self.step.samples_counted or self.updates.in_step):
            marker.samples += model.samples_in(args)
            self.step.samples_counted = True
        marker.begin_section("forward")

    # Backward passes and updates

    def backward_begins(self, label: str = "backward") -> None:
        marker = self._marker
        if marker.evaluation is not None:
            if self.backward_passes and not self._evaluation.was_backbone(None):
                return  # as in an adversarial evaluation
            self._end_evaluation_for(None)
        source: StepSource = "optimizer" if self.updates.has_optimizer else "backward"
        if not self.is_training and not self._train(source):
            return
        if self.step.is_complete or not marker.is_in_step():
            missed_call, self._fetches_first = (
                self.step.has_call and not self.backward_passes,
                False,
            )
            self.next_step()
            if missed_call:
                marker.abandon_section("forward")
        if self.dataset is not None:
            self.trained.datasets.add(self.dataset)
        self.step.has_gradients, self.step.samples_counted = True, False
        self.backward_passes += 1
        self.step.awaits_backward = False
        marker.begin_section(label)

    def backward_ends(self) -> None:
        self._marker.end_section()
        if self.updates.unheard:
            self.updates.note_weights()
        if self.source == "backward":
            self.step.is_complete = True

    def optimizer_made(self, optimizer: Any) -> None:
        self._look_for_updates()  # by one that it is about to replace
        self.updates.expect(optimizer)

    def _look_for_updates(self) -> None:
        if self.updates.unheard:
            self.step.is_complete |= self.updates.add_unheard()

    def update_begins(self, optimizer: int) -> None:
        marker = self._marker
        self.trained.in_eval_mode |= marker.evaluation is not None
        marker.end_evaluation()
        self.updates.unheard.pop(optimizer, None)
        if self.source != "optimizer" and not self._train("optimizer"):
            return
        if not marker.is_in_step() or (self.step.is_complete and optimizer in self.updates.in_step):
            self.next_step()
        elif optimizer in self.updates.in_step:  # we waited for another, which did not come
            marker.abandon_step()
            marker.next_step()
        marker.begin_section("optimizer")

    def update_ends(self, optimizer: int) -> None:
        self._marker.end_section()
        self.step.is_complete |= self.updates.add(optimizer)

    # CUDA graphs

    def replay_begins(self, sections: set[str], model: Model, graph: int) -> None:
        """A graph that holds several sections is one of its own."""
        if "backward" in sections:
            self.backward_begins("graph" if sections & {"forward", "optimizer"} else "backward")
        elif "optimizer" in sections:
            self.update_begins(graph)
        elif "forward" in sections:
            self.calling(model, None, (), has_gradients=False)

    def replay_ends(self, sections: set[str], graph: int) -> None:
        if "optimizer" in sections:
            self.update_ends(graph)
            self.step.is_complete = True
        elif "backward" in sections:
            self.backward_ends()
        elif "forward" in sections:
            self._marker.end_section()

    # Phases

    def saving(self) -> Start | None:
        if self.source is None:
            return None
        self._marker.end_evaluation()
        if self.step.is_complete:
            self._marker.end_step()
        return self._marker.begin_phase("save")

    def follow_framework(self, source: StepSource) -> None:
        """What comes after a framework's training is evaluation, or more training."""
        self.source, self.is_training = source, True
        self.backward_passes += 1

    def finish(self) -> None:
        """The last step lasts until some unknown time before now."""
        marker = self._marker
        marker.end_evaluation()
        if self._has_work():
            marker.abandon_step()
        else:
            marker.cancel_step()

    def _is_other_data(self) -> bool:
        return self.dataset is not None and self.dataset not in self.trained.datasets

    def _end_evaluation_for(self, trained: Model | None) -> None:
        is_backbone = self._evaluation.was_backbone(trained)
        for model in self._evaluation.called if is_backbone else ():
            model.was_in_step = True
        self._marker.end_evaluation("cancelled" if is_backbone else None)

    def _evaluate(self, dataset: int | None, *models: Model) -> None:
        marker = self._marker
        self._evaluation, self._waiting_samples = Evaluation(dataset, *models), 0
        if marker.evaluation is not None or not (self.is_training or self._train("optimizer")):
            return
        if self.step.is_complete or self.updates.in_step:
            marker.end_step()
        elif not self.step.has_gradients:
            marker.cancel_step()
        marker.end_section()
        marker.evaluation = marker.begin_phase("eval")

    # Steps

    def _is_empty(self) -> bool:
        return not (self.step.has_call or self._has_work() or self._marker.samples)

    def _has_work(self) -> bool:
        if self.is_training:
            return self.step.has_gradients or bool(self.updates.in_step)
        return self.step.has_call

    def _train(self, source: StepSource) -> bool:
        """False if the timer is off."""
        if not self.is_training:
            self._marker.cancel_step()
        if self._marker.is_on(source):
            self.source, self.is_training = source, True
        return self.is_training

    def _count_steps(self, count: int) -> None:
        for _ in range(count):
            self._marker.next_step()
            self._marker.abandon_step()

    def next_step(self) -> None:
        marker = self._marker
        if not marker.is_in_step() and not (self.source and marker.is_on(self.source)):
            return
        marker.next_step()
        self._had_batch = self.dataset is not None
        if self._waiting_samples:
            marker.abandon_section("data")
            marker.samples, self._waiting_samples = self._waiting_samples, 0
        else:
            self.dataset = None
        self.updates.in_step.clear()
        self.step = OpenStep()
