"""Telling an evaluation from training, by the models and the data that training has used."""

import weakref
from typing import Any

from gpumond.client.auto.models import Model

_CALLS_OF_A_BACKBONE = 4  # in a step, at most
_MODELS_WATCHED = 4


class Trained:
    """It keeps no module alive."""

    def __init__(self) -> None:
        self.modules: set[int] = set()
        self.datasets: set[int] = set()
        self.in_eval_mode = False  # the program trains without switching its model back
        self._latest: list[weakref.ref[Any]] = []

    def add(self, model: Model, module: Any) -> None:
        model.was_trained = True
        self.modules.add(id(module))
        self._latest = [*self._latest, weakref.ref(module)][-_MODELS_WATCHED:]

    def is_switched_to_eval(self) -> bool:
        modes = (getattr(reference(), "training", True) for reference in self._latest)
        return not (self.in_eval_mode or all(modes))


class Evaluation:
    """What has been seen of one that may yet turn out to be the start of a step."""

    def __init__(self, dataset: int | None = None, *called: Model) -> None:
        self.dataset = dataset
        self.called = list(called)  # its first calls, if it has had no fetch

    def add_call(self, model: Model) -> None:
        if 0 < len(self.called) <= _CALLS_OF_A_BACKBONE:
            self.called.append(model)

    def was_backbone(self, trained: Model | None) -> bool:
        """A few calls of frozen models, right before the one that trains, were part of its step."""
        are_few = 0 < len(self.called) <= _CALLS_OF_A_BACKBONE
        return are_few and not any(each.was_trained or each is trained for each in self.called)
