"""Plain training loops give the figures of regions that were placed with care."""

import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from gpumond.client import timer
from tests.auto.support import Net, Samples, Sgd, instrumented, loader, model_and_optimizer, spend

X = torch.ones(4, 2)


def update(model, optimizer, x=X):
    optimizer.zero_grad()
    nn.MSELoss()(model(x), x).backward()
    optimizer.step()


def epochs():
    model, optimizer = model_and_optimizer()
    batches = loader(5)
    for _ in range(2):
        for x, _ in batches:
            update(model, optimizer, x)
            spend(7)
        spend(1000)


def test_a_loop_over_a_loader():
    found = instrumented(epochs)
    assert found.calls == {"data": 10, "forward": 10, "backward": 10, "optimizer": 10, "step": 10}
    assert found.usual_ms == {
        "data": 40,
        "forward": 100,
        "backward": 200,
        "optimizer": 30,
        "step": 377,
    }
    assert found.total_ms["step"] == 10 * 377 - 40  # the first wait is part of the start-up
    assert (found.counts, found.source) == ({"samples": 40}, "optimizer")


def no_loader():
    model, optimizer = model_and_optimizer()
    for _ in range(6):
        spend(15)
        for _ in range(3):
            model(X).sum().backward()
        optimizer.step()
    spend(5000)


def test_accumulation_without_a_loader():
    found = instrumented(no_loader)
    assert found.calls == {"forward": 18, "backward": 18, "optimizer": 6, "step": 6}
    assert found.total_ms["step"] == 5 * (900 + 30 + 15)  # the last has no known end
    assert found.counts == {"samples": 72}


def accumulating():
    model, optimizer = model_and_optimizer()
    for number, (x, _) in enumerate(loader(7), 1):
        model(x).sum().backward()
        if number % 3 == 0:
            optimizer.step()
    optimizer.step()


def test_accumulation_with_a_last_update_after_the_loop():
    found = instrumented(accumulating)
    assert found.calls == {"data": 7, "forward": 7, "backward": 7, "optimizer": 3, "step": 3}
    assert found.counts == {"samples": 28}


def scaled():
    model, optimizer = model_and_optimizer()
    scaler = torch.amp.GradScaler("cpu")
    for number, (x, _) in enumerate(loader(6)):
        scaler.scale(model(x).sum() * (torch.inf if number in (0, 3) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="needs a scaler for the CPU")
def test_steps_that_a_scaler_skips_count():
    found = instrumented(scaled)
    assert (found.calls["step"], found.calls["optimizer"]) == (6, 6)
    assert found.total_ms["optimizer"] == 4 * 30


def gan(has_loader):
    (critic, for_critic), (generator, for_generator) = model_and_optimizer(), model_and_optimizer()
    for _ in loader(6) if has_loader else range(6):
        fake = generator(X)
        critic(fake.detach()).sum().backward()
        for_critic.step()
        critic(fake).sum().backward()
        for_generator.step()
        with torch.no_grad():
            generator(X)


@pytest.mark.parametrize("has_loader", [True, False])
def test_two_optimizers_make_one_step(has_loader):
    found = instrumented(gan, has_loader)
    assert (found.calls["step"], found.calls["optimizer"], found.calls["backward"]) == (6, 12, 12)
    assert found.usual_ms["step"] == 400 + 600 + 60 + 40 * has_loader
    assert found.counts == {"samples": 24}


def second_optimizer(every):
    model, optimizer = model_and_optimizer()
    _, rare = model_and_optimizer()
    for number in range(1, 13):
        update(model, optimizer)
        if every and number % every == 0:
            rare.step()


@pytest.mark.parametrize("every", [None, 4])
def test_an_optimizer_that_is_rarely_or_never_used_holds_up_no_step(every):
    found = instrumented(second_optimizer, every)
    assert (found.calls["step"], found.usual_ms["step"]) == (12, 330)


def by_hand():
    model = Net()
    for x, _ in loader(8):
        model(x).sum().backward()
        with torch.no_grad():
            model.layer.weight -= model.layer.weight.grad


def test_without_an_optimizer_a_step_is_a_backward_pass():
    found = instrumented(by_hand)
    assert (found.source, found.calls["step"], found.usual_ms["step"]) == ("backward", 8, 340)
    assert list(found.calls.items()) == [("data", 8), ("forward", 8), ("backward", 8), ("step", 8)]


def with_a_closure():
    model = Net()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, tolerance_change=0, lr=1e-3)

    def closure():
        optimizer.zero_grad()
        (loss := model(X).square().sum()).backward()
        return loss

    for _ in range(4):
        optimizer.step(closure)


def test_a_closure_s_passes_lie_beside_the_optimizer():
    found = instrumented(with_a_closure)
    assert (found.calls["step"], found.calls["forward"], found.calls["backward"]) == (4, 12, 12)
    assert (found.total_ms["optimizer"], found.usual_ms["step"]) == (0, 900)


def prefetching():
    model, optimizer = model_and_optimizer()
    batches = iter(loader(7))
    x, _ = next(batches)
    for _ in range(6):
        loss = model(x).sum()
        x, _ = next(batches)
        loss.backward()
        optimizer.step()


def test_a_fetch_between_forward_and_backward():
    found = instrumented(prefetching)
    assert (found.calls["step"], found.usual_ms["step"], found.usual_ms["data"]) == (6, 370, 40)


def with_more_between(has_criterion):
    model, optimizer = model_and_optimizer()
    for number, (x, _) in enumerate(loader(6)):
        output = model(x)
        spend(3)
        loss = nn.MSELoss()(output, x) if has_criterion else output.sum()
        spend(20)
        loss.backward()
        optimizer.step()
        if number == 3:
            model(x), spend(500)
    return [each.host_ms for each in timer.history() if each.path == "step"]


@pytest.mark.parametrize(("has_criterion", "ms"), [(True, 103), (False, 123)])
def test_a_forward_pass_ends_with_its_loss_or_else_at_backward(has_criterion, ms):
    found = instrumented(with_more_between, has_criterion)
    assert (found.calls["step"], found.total_ms["forward"]) == (6, 6 * ms)
    assert found.value[3] - found.value[4] == pytest.approx(600)


def several_updates_a_batch():
    model, optimizer = model_and_optimizer()
    for x, _ in loader(3):
        for _ in range(4):
            update(model, optimizer, x)


def test_each_of_several_updates_on_one_batch_is_a_step():
    found = instrumented(several_updates_a_batch)
    assert (found.calls["step"], found.calls["forward"], found.calls["data"]) == (12, 12, 3)


def distilling():
    student, optimizer = model_and_optimizer()
    teacher = Net().eval()
    for x, _ in loader(5):
        with torch.no_grad():
            target = teacher(x)
        (checkpoint(student, x.requires_grad_(), use_reentrant=True) - target).sum().backward()
        optimizer.step()


def test_a_teacher_and_recomputation_are_part_of_the_step():
    found = instrumented(distilling)
    assert (found.calls["step"], found.calls["backward"], found.usual_ms["backward"]) == (5, 5, 300)
    assert found.usual_ms["step"] == 40 + 200 + 300 + 30


def after_looking_around():
    model, batches = Net(), loader(5)
    for _ in batches:
        pass
    model(next(iter(batches))[0])
    optimizer = Sgd(model.parameters(), lr=0.1)
    for x, _ in batches:
        update(model, optimizer, x)


def test_a_look_at_the_data_and_at_the_model_is_no_step():
    found = instrumented(after_looking_around)
    assert (found.calls["step"], found.counts) == (5, {"samples": 20})


def in_a_thread():
    (thread := threading.Thread(target=epochs)).start()
    thread.join()


def test_training_in_another_thread():
    found = instrumented(in_a_thread)
    assert (found.calls["step"], found.usual_ms["step"]) == (10, 377)


def with_workers():
    model, optimizer = model_and_optimizer()

    class Augmented(Samples):
        def __getitem__(self, index):
            return Net()(torch.ones(2)).detach()

    for x in DataLoader(Augmented(24), batch_size=4, num_workers=1, multiprocessing_context="fork"):
        update(model, optimizer, x)


def test_loader_workers_are_not_timed(tmp_path):
    assert instrumented(with_workers).calls["step"] == 6
    assert [run.name for run in tmp_path.glob("runs/jobs/job/*")] == ["rank0-cpu"]


def fast(style):
    model = nn.Linear(2, 2)
    model.register_forward_hook(lambda *_: spend(1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    batches = DataLoader(torch.ones(1198, 2), batch_size=4)
    for epoch in range(3):
        for number, x in enumerate(batches if style == "loader" else [X] * 299 + [X[:2]]):
            spend(500 * ((epoch, number) == (2, 151)))
            update(model, optimizer, x)
            if number == 100:
                torch.save(model.state_dict(), "model.pt")
        spend(0 if style == "calls" else 1000)
        model.eval()
        with torch.no_grad():
            for x in batches if style == "loader" else [X] * 300:
                model(x)
        model.train()
    return timer.summary()["step"].host_ms


@pytest.mark.parametrize(("style", "samples"), [("loader", 3 * 1198), ("calls", 3 * 1198)])
def test_fast_steps_are_all_counted_and_few_are_timed(style, samples):
    found = instrumented(fast, style)
    sections = ["forward", "backward", "optimizer", "step", *["data"] * (style == "loader")]
    assert found.calls == dict.fromkeys(sections, 900) | {"eval": 3, "save": 3}
    assert (found.counts, found.total_ms["eval"]) == ({"samples": samples}, 900)
    assert found.total_ms["forward"] < 300
    assert (found.value.measured, found.value.max) == (900, pytest.approx(501))
    assert found.value.total == pytest.approx(900 + 500)


def unheard():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number, (x, _) in enumerate(loader(8), 1):
        model(x).sum().backward()
        if number % 2 == 0:
            torch.optim.SGD.step.__wrapped__(optimizer)


def test_an_update_that_runs_no_hook_shows_in_the_weights():
    found = instrumented(unheard)
    assert (found.calls["step"], found.usual_ms["step"]) == (4, 680)


def with_rollouts():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for number in range(1200):
        with torch.no_grad():
            for _ in range(number % 7):
                model(X)
        update(model, optimizer)
        spend(1)


def test_fast_steps_that_differ_are_not_taken_for_one_another():
    found = instrumented(with_rollouts)
    assert found.calls["step"] == found.calls["backward"] == 1200
    assert found.calls["forward"] == pytest.approx(4 * 1200, rel=0.1)


def fast_wgan():
    critic, generator = nn.Linear(2, 2), nn.Linear(2, 2)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0) for each in (critic, generator)]
    for number, x in enumerate(DataLoader(torch.ones(4000, 2), batch_size=4)):
        update(critic, optimizers[0], x)
        if number % 5 == 0:
            update(generator, optimizers[1], x)
        spend(1)


def test_a_fast_loop_whose_second_optimizer_is_rare():
    found = instrumented(fast_wgan)
    assert (found.calls["step"], found.calls["optimizer"]) == (1000, 1200)
    assert found.counts == {"samples": 4000}


def fast_with_a_frozen_backbone():
    backbone, head = torch.jit.freeze(torch.jit.script(nn.Linear(2, 2).eval())), nn.Linear(2, 2)
    optimizer = torch.optim.SGD(head.parameters(), lr=0)
    for _ in range(600):
        with torch.no_grad():
            features = backbone(X)
        update(head, optimizer, features)
        spend(1)


def test_a_frozen_backbone_is_part_of_the_step():
    found = instrumented(fast_with_a_frozen_backbone)
    assert (found.calls["step"], "eval" in found.calls) == (600, False)
    assert found.calls["forward"] == 2 * 600 - 1


def forgetting_to_switch_back():
    model, optimizer = model_and_optimizer()
    for _ in range(3):
        for _ in range(5):
            update(model, optimizer)
        model.eval()
        with torch.no_grad():
            model(X)


def test_training_that_stays_in_eval_mode_is_known_by_its_first_update():
    found = instrumented(forgetting_to_switch_back)
    assert (found.calls["step"], found.calls["backward"], found.usual_ms["step"]) == (15, 14, 330)


def sampling_in_a_fast_loop():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for number, x in enumerate(DataLoader(torch.ones(1200, 2), batch_size=4)):
        update(model, optimizer, x)
        if number % 3 == 1:  # by when the order of fetch and forward is known
            model(x)
        spend(5)


def test_a_stray_forward_pass_takes_in_nothing_under_the_budget_either():
    found = instrumented(sampling_in_a_fast_loop)
    assert (found.calls["step"], found.total_ms["forward"]) == (300, 0)
