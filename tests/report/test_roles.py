"""Rules know a region by its role, and never by letters that its label happens to hold."""

import contextlib

import pytest

from tests.report.simulation import running


def places(report):
    return [(finding.kind, finding.region) for finding in report.findings]


@pytest.mark.parametrize("label", ["recommender", "async_augment"])
def test_a_label_that_only_resembles_a_collective_hides_no_straggler(logdir, report, label):
    for number in range(3):
        with running(logdir, rank=number, on_gpu=False) as rank:
            for _ in rank.timer.steps(rank.loader(100)):
                with rank.timer(label):
                    rank.wait(105 if number == 1 else 5)
                rank.cnn_step(backward_ms=0 if number == 1 else 100)
    assert places(report()) == [("straggler", label)]
    assert report().findings[0].rank == 1


@pytest.mark.parametrize(
    ("every", "paths", "is_stall"),
    [
        (25, ["update_dashboard"], True),
        (25, ["save_optimizer"], True),
        (25, ["wandb_sync"], True),
        (25, ["optimizer"], False),
        (25, ["update"], False),
        (25, ["optimizer/clip"], False),
        (25, ["all_reduce", "optimizer"], False),
        (8, ["all_reduce"], False),
    ],
)
def test_work_in_every_nth_step_is_a_stall_unless_it_trains(logdir, report, every, paths, is_stall):
    with running(logdir, on_gpu=False) as rank:
        for number in rank.timer.steps(range(200)):
            with rank.timer("forward"):
                rank.wait(20)
            for path in paths if number % every == every - 1 else []:
                with contextlib.ExitStack() as regions:
                    for label in path.split("/"):
                        regions.enter_context(rank.timer(label))
                    rank.wait(500 if path == paths[0] else 5)
    assert places(report()) == ([("stall", paths[0])] if is_stall else [])


@pytest.mark.parametrize(("label", "is_wait"), [("load_data", True), ("metadata", False)])
def test_any_region_with_the_role_of_data_is_a_wait_for_it(logdir, report, label, is_wait):
    with running(logdir, on_gpu=False) as rank:
        for _ in rank.timer.steps(range(100)):
            with rank.timer(label):
                rank.wait(80)
            rank.cnn_step()
    assert places(report()) == ([("input_bound", label)] if is_wait else [])
