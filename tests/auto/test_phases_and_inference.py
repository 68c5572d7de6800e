"""Evaluation and saving are kept out of the step. Inference goes by batches or calls."""

import contextlib
import copy
import pickle

import pytest
import torch

from gpumond.report.build import Request, build_report
from tests.auto.support import Net, instrumented, loader, model_and_optimizer, spend
from tests.auto.test_training_loops import X, update


def report_of(tmp_path):
    return build_report(Request([tmp_path / "runs"]))[0]


def validating(switches, around, inside, is_first):
    model, optimizer = model_and_optimizer()
    training, validation = loader(5), loader(3)

    def validate():
        model.train(not switches)
        with torch.no_grad() if around else contextlib.nullcontext():
            for x, _ in validation:
                with torch.no_grad() if inside else contextlib.nullcontext():
                    torch.nn.MSELoss()(model(x), x)

    if is_first:
        validate()
    for _ in range(3):
        for x, _ in training:
            model.train()
            update(model, optimizer, x)
        validate()
        spend(1000)


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize(
    "how", [(True, True, False), (True, False, True), (True, False, False), (False, True, False)]
)
def test_validation_is_a_phase(how, is_first):
    found = instrumented(validating, *how, is_first and any(how[1:]))
    assert (found.calls["step"], found.calls["forward"], found.calls["data"]) == (15, 15, 15)
    assert (found.usual_ms["step"], found.usual_ms["eval"]) == (370, 3 * 140)
    assert found.calls["eval"] == 3 + (is_first and any(how[1:]))
    assert found.counts == {"samples": 60}


def test_validation_that_shows_only_in_its_calls_is_a_phase_after_one_batch():
    found = instrumented(validating, False, False, True, False)
    assert (found.calls["step"], found.usual_ms["step"]) == (15, 370)
    assert (found.calls["eval"], found.counts) == (3, {"samples": 60})
    assert found.total_ms["eval"] >= 3 * 2 * 140


def as_nanogpt():
    model, optimizer = model_and_optimizer()
    for number in range(9):
        if number % 4 == 0:
            model.eval()
            with torch.no_grad():
                for _ in range(5):
                    model(X)
            model.train()
            torch.save(Slow(), "checkpoint.pt")
        update(model, optimizer)
        pickle.dumps(X), copy.deepcopy(model)


class Slow:
    def __reduce__(self):
        spend(700)
        return int, ()


def test_evaluation_and_saves_without_a_loader():
    found = instrumented(as_nanogpt)
    assert (found.calls["step"], found.calls["eval"], found.calls["save"]) == (9, 3, 3)
    assert (found.total_ms["eval"], found.total_ms["save"]) == (1500, 2100)
    assert found.total_ms["step"] == 8 * 330


def with_a_teacher_and_a_last_test():
    (model, optimizer), teacher = model_and_optimizer(), Net().eval()
    update(model, optimizer), teacher(X)
    for _ in range(5):
        with torch.no_grad():
            teacher(X)
        update(model, optimizer)
    with torch.no_grad():
        copy.deepcopy(model).eval()(X)


def test_a_copy_of_the_model_is_evaluated_and_a_teacher_is_not():
    found = instrumented(with_a_teacher_and_a_last_test)
    assert (found.calls["step"], found.calls["eval"], found.total_ms["eval"]) == (6, 1, 100)


def inferring(has_loader, count=10):
    first, second = Net().eval(), Net().eval()
    with torch.inference_mode():
        for _ in loader(count) if has_loader else range(count):
            second(first(X))
            spend(5)


@pytest.mark.parametrize(("has_loader", "source"), [(True, "batches"), (False, "calls")])
def test_inference_goes_by_batches_or_calls(has_loader, source, tmp_path):
    found = instrumented(inferring, has_loader)
    assert (found.source, found.calls["step"]) == (source, 10)
    assert (found.usual_ms["step"], found.usual_ms["forward"]) == (205 + 40 * has_loader, 100)
    assert report_of(tmp_path).job.steps_found_by == source


def test_a_few_calls_are_no_loop_and_leave_no_log(tmp_path):
    assert instrumented(inferring, False, 3).calls == {}
    assert not (tmp_path / "runs").exists()


def features_then_training():
    from gpumond.client import timer

    inferring(True, 30)
    timer.flush()
    model, optimizer = model_and_optimizer()
    for x, _ in loader(12):
        update(model, optimizer, x)


def test_training_replaces_the_inference_before_it(tmp_path):
    found = instrumented(features_then_training)
    assert (found.source, found.calls["step"], found.calls["forward"]) == ("optimizer", 12, 12)
    report = report_of(tmp_path)
    assert report.job.steps.count + report.job.steps.warm_up_count == 12
    assert report.job.steps.mean_ms == pytest.approx(370)


def timing_itself(untimed_steps, own_timer):
    from gpumond.client import Timer, timer

    model, optimizer = model_and_optimizer()
    for _ in range(untimed_steps):
        update(model, optimizer)
        timer.flush()
    with Timer(logdir="runs", run="job") if own_timer else contextlib.nullcontext(timer) as own:
        for x, _ in own.steps(loader(5)):
            with own("train"):
                update(model, optimizer, x)
    return [each.step for each in own.history() if each.path == "step"]


@pytest.mark.parametrize("own_timer", [False, True])
@pytest.mark.parametrize("untimed_steps", [0, 1, 12])
def test_a_program_that_times_itself_keeps_its_figures(untimed_steps, own_timer, tmp_path):
    found = instrumented(timing_itself, untimed_steps, own_timer)
    assert found.calls == ({} if own_timer else {"data": 5, "train": 5, "step": 5})
    assert found.value == [0, 1, 2, 3, 4]
    job = report_of(tmp_path).job
    assert {region.path for region in job.regions} == {"step", "data", "train"}
    assert (job.steps.count + job.steps.warm_up_count, job.steps_found_by) == (5, None)


def counting():
    from gpumond.client import timer

    model, optimizer = model_and_optimizer()
    for x, _ in loader(5):
        update(model, optimizer, x)
        timer.count(tokens=100, samples=1)


def test_a_program_may_count_for_the_steps_that_were_found():
    found = instrumented(counting)
    assert (found.calls["step"], found.counts) == (5, {"tokens": 500, "samples": 5})
