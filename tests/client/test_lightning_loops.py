"""Lightning's loop as programs bend it. Times are those of the test's own clock."""

import copy
import pickle

import pytest

from tests.client.support import counts, only_run, repeat, runs, spent_ms, step_numbers

lightning = pytest.importorskip("lightning")
import torch  # noqa: E402
from lightning.pytorch.callbacks import BatchSizeFinder, LambdaCallback  # noqa: E402
from lightning.pytorch.callbacks import LearningRateFinder as RateFinder  # noqa: E402
from lightning.pytorch.tuner import Tuner  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

from gpumond.client.integrations.lightning import TimerCallback  # noqa: E402
from tests.client.models import Costly, assert_fit  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = torch.ones(15, 2)  # four batches, the last of three


class Model(lightning.LightningModule):
    """A forward pass takes 1 ms, a backward pass 10 and an optimizer's step 100."""

    def __init__(self, spend=None):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
        self.spend, self.batch_size, self.lr = spend, 4, 0.01

    def forward(self, x):
        return self.layer(x)

    def loss(self, batch):
        return Costly.apply(self(batch), self.spend).sum() if self.spend else self(batch).sum()

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.loss(batch)

    test_step = validation_step

    def train_dataloader(self):
        return DataLoader(ROWS, batch_size=self.batch_size)

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.lr)
        if self.spend:
            optimizer.register_step_post_hook(lambda *_: self.spend(100))
        return optimizer


def manual(timer, training_step, **methods):
    model = type("Manual", (Model,), {"training_step": training_step, **methods})(timer.spend)
    model.automatic_optimization = False
    return model


def new_trainer(timer, *callbacks, **options):
    usual = {"max_epochs": 1, "limit_val_batches": 0, "num_sanity_val_steps": 0, "logger": False}
    usual |= {
        f"enable_{what}": False for what in ("progress_bar", "model_summary", "checkpointing")
    }
    usual |= {"accelerator": "cpu", "callbacks": [TimerCallback(timer), *callbacks]}
    return lightning.Trainer(**usual | options)


@pytest.mark.parametrize("tells_lightning", [True, False])
def test_each_pass_of_a_gan_is_timed_and_the_logging_after_it_is_none(clocked, tells_lightning):
    def training_step(self, batch):
        for optimizer in self.optimizers(use_pl_optimizer=tells_lightning):
            loss = self.loss(batch)
            self.manual_backward(loss) if tells_lightning else loss.backward()
            optimizer.step()
        self.spend(1000)

    def two(self):
        return [Model.configure_optimizers(self) for _ in range(2)]

    new_trainer(clocked).fit(manual(clocked, training_step, configure_optimizers=two))
    assert spent_ms(clocked) == {"forward": 8, "backward": 80, "optimizer": 800, "step": 4888}
    passes = dict.fromkeys(("forward", "backward", "optimizer"), 8)
    assert counts(clocked) == {"step": 4, "data": 4, **passes}
    assert step_numbers(clocked) == ([0, 2, 4, 6] if tells_lightning else [0, 1, 2, 3])


@pytest.mark.parametrize("tells_lightning", [True, False])
def test_accumulating_by_hand_makes_a_step_of_each_update(clocked, tells_lightning):
    def training_step(self, batch, index):
        self.manual_backward(self.loss(batch))
        if index % 2:
            self.optimizers(use_pl_optimizer=tells_lightning).step()

    new_trainer(clocked, max_epochs=2).fit(manual(clocked, training_step))
    assert (step_numbers(clocked), counts(clocked)["forward"]) == ([0, 1, 2, 3], 8)


@pytest.mark.parametrize("has_optimizer", [True, False])
@pytest.mark.parametrize("has_backward", [True, False])
def test_with_no_optimizers_step_each_batch_is_a_step(clocked, logdir, has_optimizer, has_backward):
    def training_step(self, batch):
        loss = self.loss(batch)
        if has_backward:
            self.manual_backward(loss)
            with torch.no_grad():
                for weight in self.parameters():
                    weight -= weight.grad / 100

    methods = {} if has_optimizer else {"configure_optimizers": lambda self: None}
    new_trainer(clocked, max_epochs=2).fit(manual(clocked, training_step, **methods))
    assert step_numbers(clocked) == list(range(8))
    clocked.close()
    assert only_run(logdir)


@pytest.mark.parametrize("is_automatic", [True, False])
def test_the_passes_in_a_closure_are_not_the_optimizers(clocked, is_automatic):
    def training_step(self, batch):
        self.optimizers().step(lambda: self.manual_backward(loss := self.loss(batch)) or loss)

    model = Model(clocked.spend) if is_automatic else manual(clocked, training_step)
    model.configure_optimizers = lambda: torch.optim.LBFGS(model.parameters(), max_iter=3)
    new_trainer(clocked, max_steps=1).fit(model)
    passes = counts(clocked)["backward"]
    assert passes > 1
    assert spent_ms(clocked) == {"forward": passes, "backward": 10 * passes, "step": 11 * passes}


def test_on_the_stand_in_gpu_each_pass_has_its_own_kernels(timer, cuda):
    def training_step(self, batch):
        self.manual_backward(self.loss(batch))
        with timer("second"):
            self.manual_backward(self.loss(batch))
        self.optimizers().step()

    timer.spend = cuda.launch
    new_trainer(timer, max_steps=2).fit(manual(timer, training_step))
    summary = timer.summary()
    for path, ms in {"forward": 4, "forward/second": 2, "backward": 40, "optimizer": 200}.items():
        assert summary[path].gpu_ms.total > 0.99 * ms
    assert summary["step"].gpu_ms.self_total >= 0
    assert not any(region.overlapped for region in summary.values())


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_on_a_real_gpu_both_forward_passes_of_a_gan_are_timed(timer, precision):
    def training_step(self, batch):
        for _ in range(2):
            torch.cuda._sleep(40_000_000)  # 20 ms at 2 GHz
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    timer.spend = None
    trainer = new_trainer(timer, accelerator="gpu", devices=1, precision=precision, max_epochs=3)
    trainer.fit(manual(timer, training_step))
    summary = timer.summary()
    assert summary["forward"].gpu_ms.measured == summary["backward"].gpu_ms.measured == 24
    assert summary["forward"].gpu_ms.p50 > 10 > summary["backward"].gpu_ms.p50
    assert summary.counts == {"samples": 45}


def test_an_extra_backward_pass_in_automatic_optimization(clocked):
    class Adversarial(Model):
        def training_step(self, batch):
            self.loss(batch).backward()
            return self.loss(batch)

    new_trainer(clocked).fit(Adversarial(clocked.spend))
    assert spent_ms(clocked) == {"forward": 8, "backward": 80, "optimizer": 400, "step": 488}


def test_a_step_that_fetches_its_own_batches(clocked):
    class Fetching(Model):
        def training_step(self, dataloader_iter):
            return sum(self.loss(next(dataloader_iter)[0]) for _ in range(2))

    loader = DataLoader(ROWS[:12], 3, collate_fn=lambda rows: clocked.spend(5) or torch.stack(rows))
    new_trainer(clocked).fit(Fetching(clocked.spend), loader)
    assert spent_ms(clocked).items() >= {"data": 20, "forward": 4, "backward": 40}.items()
    assert (step_numbers(clocked), clocked.summary().counts) == ([0, 1], {"samples": 12})


def test_starting_a_loader_is_a_wait_for_data_or_part_of_evaluation(clocked):
    class SlowStart(DataLoader):
        def __iter__(self):
            clocked.spend(1000)
            return super().__iter__()

    trainer = new_trainer(clocked, max_epochs=3, limit_val_batches=1.0)
    trainer.fit(Model(), SlowStart(ROWS, 4), SlowStart(ROWS, 4))
    assert spent_ms(clocked) == {"data": 2000, "step": 2000, "eval": 3000}


def test_a_loader_with_no_length(clocked):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(ROWS)

    new_trainer(clocked, max_epochs=2).fit(Model(), DataLoader(Stream(), 4))
    assert (counts(clocked)["step"], clocked.summary().counts) == (8, {"samples": 30})


@pytest.mark.parametrize(
    "tune",
    [
        lambda trainer, model: Tuner(trainer).lr_find(model, num_training=6),
        lambda trainer, model: Tuner(trainer).scale_batch_size(model, max_trials=2),
        lambda trainer, model: trainer.callbacks.append(RateFinder(num_training_steps=6)),
        lambda trainer, model: trainer.callbacks.append(BatchSizeFinder(max_trials=2)),
    ],
)
def test_a_tuners_trials_are_a_phase(clocked, logdir, tune):
    trainer = new_trainer(clocked, limit_val_batches=1, num_sanity_val_steps=1)
    tune(trainer, model := Model(clocked.spend))
    trainer.fit(model)
    assert step_numbers(clocked) == list(range(trainer.global_step))
    assert spent_ms(clocked)["forward"] == trainer.global_step > 0
    assert [path for path in counts(clocked) if "tune" in path] == ["tune"]
    clocked.close()
    assert only_run(logdir)


def test_a_tuner_that_fails_leaves_nothing_open(clocked):
    model, trainer = Model(lambda ms: 1 / 0), new_trainer(clocked)
    trainer.callbacks = [callback := TimerCallback(clocked)]
    with pytest.raises(ZeroDivisionError):
        Tuner(trainer).lr_find(model)
    repeat(clocked, "after")
    assert "after" in counts(clocked)
    callback.teardown()  # or a collection would, in some later test


def test_one_callback_serves_trainer_after_trainer_and_leaves_no_trace(clocked, logdir):
    callback, backward = TimerCallback(clocked), torch.autograd.backward
    for spend in (lambda ms: 1 / 0, None, None):
        trainer = new_trainer(clocked)
        trainer.callbacks = [callback]
        try:
            trainer.fit(Model(spend))
        except ZeroDivisionError:
            assert spend
    assert step_numbers(clocked) == [0, 0, 1, 2, 3, 0, 1, 2, 3]
    assert torch.autograd.backward is backward
    assert "start" not in vars(trainer.profiler)
    clocked.close()
    assert len(runs(logdir)) == 3


def test_another_trainer_that_tests_within_a_step_takes_none_away(clocked):
    def test(*_):
        new_trainer(clocked).test(Model(clocked.spend), verbose=False)

    new_trainer(clocked, LambdaCallback(on_train_batch_end=test)).fit(Model(clocked.spend))
    assert spent_ms(clocked).items() >= {"step": 444, "test": 16}.items()


def test_samples_are_counted_in_each_phase(timer):
    trainer = new_trainer(timer, max_epochs=2, accumulate_grad_batches=3, limit_val_batches=1)
    trainer.fit(Model())
    trainer.predict(Model())
    assert timer.summary().counts == {"samples": 30, "eval/samples": 8, "predict/samples": 15}


def test_what_the_program_counts_itself_is_not_counted_twice(timer):
    timer.count(samples=1000)
    new_trainer(timer).fit(Model())
    own = LambdaCallback(on_train_batch_end=lambda *_: timer.count(samples=100))
    new_trainer(timer, own).fit(Model())
    assert timer.summary().counts == {"samples": 1415}


@pytest.mark.parametrize("is_automatic", [True, False])
def test_a_compiled_module_has_the_same_graphs_and_steps(timer, is_automatic):
    class Manual(Model):
        def training_step(self, batch):
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    def graphs_with(callbacks):
        torch._dynamo.reset()
        graphs, model = [], Model() if is_automatic else Manual()
        model.automatic_optimization = is_automatic
        trainer = new_trainer(timer, limit_train_batches=3)
        trainer.callbacks = callbacks
        trainer.fit(torch.compile(model, backend=lambda g, _: graphs.append(g) or g))
        return len(graphs)

    assert graphs_with([TimerCallback(timer)]) == graphs_with([]) > 0
    assert counts(timer).items() >= {"step": 3, "backward": 3}.items()


def test_the_model_and_the_trainer_stay_fit_while_they_train(timer):
    def use_all(trainer, model, *_):
        for use in ("save", "pickle", "deepcopy", "export", "strict export"):
            assert_fit(model, use)
        assert model.to_torchscript()(ROWS).equal(model(ROWS))
        for twin in (copy.deepcopy(trainer.callbacks[0]), pickle.loads(pickle.dumps(trainer))):
            assert twin is not trainer

    trainer = new_trainer(timer, max_steps=2)
    model = Model()
    hook = type("Hook", (lightning.Callback,), {"__reduce__": lambda _: (lightning.Callback, ())})()
    hook.on_train_batch_start = lambda *args: trainer.global_step == 1 and use_all(*args)
    trainer.callbacks.append(hook)
    trainer.fit(model)
    assert counts(timer) == dict.fromkeys(("step", "data", "forward", "backward", "optimizer"), 2)


def test_a_timed_loop_in_a_training_step_and_a_batch_that_is_passed_over(timer):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def on_train_batch_start(self, batch, number):
            return -1 if number == 3 else None

        def training_step(self, batch):
            return sum(self.layer(batch).sum() for _ in timer.steps(range(4)))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    callbacks = [TimerCallback(timer)]
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=callbacks, **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(12, 2), batch_size=2))
    summary = timer.summary()
    assert (summary["step"].count, summary["forward/data"].count) == (6, 24)
    assert summary.counts == {"samples": 12}
