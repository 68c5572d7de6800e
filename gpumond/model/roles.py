"""What a region is for, going by the whole words of its label."""

import functools
import re
from typing import Literal

Role = Literal["data", "forward", "backward", "optimizer", "collective", "eval", "save", "other"]

# A label takes the first role that has one of its words: `save_optimizer` saves.
_WORDS: dict[Role, str] = {
    "collective": (
        "allgather allreduce alltoall barrier bcast broadcast collective collectives comm comms "
        "communicate communication gather gathering nccl reduce reducescatter sync synchronise "
        "synchronization synchronize syncing"
    ),
    "backward": "backprop backpropagation backward backwards bwd",
    "save": "checkpoint checkpointing checkpoints ckpt save saving",
    "optimizer": "opt optim optimisation optimise optimiser optimization optimize optimizer "
    "optimizers",
    "forward": "forward fwd",
    "eval": "eval evaluate evaluation test val valid validate validation",
    "data": "data dataload dataloader dataloading loader",
}
# `update` is the optimizer's step only beside these words: `update_dashboard` is not.
_UPDATED = (
    "actor critic d discriminator ema g generator grad gradient gradients grads model param "
    "parameter parameters params policy step update weight weights"
)
_WORD = re.compile("[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


@functools.lru_cache(maxsize=4096)
def role_of(label: str) -> Role:
    """A word ends at a capital or at anything but a letter: `allReduce`, `bwd2`, `opt.step`."""
    words = _words(label)
    for role, own_words in _WORDS.items():
        if words.intersection(own_words.split()):
            return role
    if "update" in words and words.issubset(_UPDATED.split()):
        return "optimizer"
    return "other"


def role_of_path(path: str) -> Role:
    """The role of a PATH's last label, for a log that holds no roles."""
    return role_of(path.rpartition("/")[2].replace("%2F", "/"))


def _words(label: str) -> set[str]:
    words = " ".join(_WORD.findall(label)).lower()
    return set(words.replace("all to all", "alltoall").split())
