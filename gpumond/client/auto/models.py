"""What is known of the modules and compiled functions that the program calls directly."""

import sys
import weakref
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True, eq=False)
class Model:
    has_weights: bool = True  # a loss or a transform has none, and tells nothing about the loop
    is_batch_first: bool = True
    was_trained: bool = False  # it has been called in training mode, with gradients
    was_in_step: bool = False

    def samples_in(self, args: tuple[Any, ...]) -> int:
        """Going by the first argument of a call."""
        if not self.is_batch_first or not args or type(args[0]) is not sys.modules["torch"].Tensor:
            return 0
        shape = args[0].shape
        return shape[0] if len(shape) > 1 and type(shape[0]) is int else 0


def has_loss(output: Any) -> bool:
    """Whether a call gave a single number to differentiate, alone or beside other things."""
    parts = output.values() if isinstance(output, dict) else output
    tensor_class = sys.modules["torch"].Tensor
    return any(
        isinstance(each, tensor_class) and each.requires_grad and not each.dim()
        for each in (parts if isinstance(output, dict | tuple) else [output])
    )


def _has_own_weights(module: Any) -> bool:
    """A frozen or a quantized module has no parameters."""
    is_scripted = isinstance(module, sys.modules["torch"].jit.ScriptModule)
    return (
        is_scripted
        or hasattr(module, "_packed_params")
        or any(True for _ in module.parameters(False))
    )


class Models:
    """It keeps no module alive."""

    def __init__(self) -> None:
        self._known: dict[int, Model] = {}

    def of(self, module: Any) -> Model:
        model = self._known.get(id(module))
        if model is None:
            model = self._known[id(module)] = Model(
                has_weights=any(map(_has_own_weights, module.modules())),
                is_batch_first=all(vars(m).get("batch_first", True) for m in module.modules()),
            )
            weakref.finalize(module, self._known.pop, id(module), None)
        return model
