"""Places in a program's source."""

from dataclasses import dataclass
from pathlib import PurePath

# They run the user's code, or lie around it, and are never the user's own.
FRAMEWORKS = frozenset({
    "IPython", "_pytest", "absl", "accelerate", "click", "composer", "debugpy", "deepspeed",
    "fastai", "fastcore", "fire", "gin", "gpumond", "hydra", "ignite", "ipykernel",
    "ipykernel_launcher", "joblib", "jsonargparse", "keras", "lightning", "lightning_fabric",
    "lightning_utilities", "mlflow", "mmengine", "optuna", "peft", "pluggy", "pytest",
    "pytorch_lightning", "ray", "sacred", "sentence_transformers", "skorch", "submitit", "timm",
    "torch", "torchvision", "tornado", "tqdm", "traitlets", "transformers", "trl", "typer",
    "wandb", "wrapt",
})  # fmt: skip


@dataclass(frozen=True)
class Location:
    """A line of a Python file."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{PurePath(self.file).name}:{self.line}"
