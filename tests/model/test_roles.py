import pytest

from gpumond.model.region_stats import path_part
from gpumond.model.roles import role_of, role_of_path

LABELS = {
    "data": ["data", "load_data", "DataLoader", "wait for data"],
    "forward": ["forward", "fwd2", "G.forward", "eval_forward"],
    "backward": ["backward", "BWD", "fwd+bwd", "loss/backward"],
    "optimizer": ["optimizer", "opt.step", "update", "update_weights", "updateG"],
    "collective": ["all_reduce", "allReduce", "allgather", "all-to-all", "grad_sync", "NCCLWait"],
    "eval": ["eval", "validation", "val_data"],
    "save": ["save", "checkpoint", "save_optimizer"],
    "other": [
        *("recommender", "async_augment", "update_dashboard", "metadata", "interval", "commit"),
        *("step", "copy_all_to_gpu", "options", "前向", "2"),
    ],
}


@pytest.mark.parametrize(
    ("label", "role"), [(label, role) for role, labels in LABELS.items() for label in labels]
)
def test_a_label_gives_its_role_by_whole_words(label, role):
    assert role_of(label) == role
    assert role_of_path(f"backward/{path_part(label)}") == role
