"""The Hugging Face Trainer's loop as programs bend it. Times are those of the test's own clock."""

import copy
import pickle

import pytest

from tests.client.support import counts, only_run, repeat, runs, spent_ms, step_numbers

transformers = pytest.importorskip("transformers")
import torch  # noqa: E402
from transformers import Trainer  # noqa: E402

from gpumond.client.integrations.transformers import TimerCallback  # noqa: E402
from tests.client.models import USES, Costly, assert_fit  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = [{"input_ids": torch.ones(2)}] * 15  # four batches, the last of three


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def forward(self, input_ids):
        return (self.layer(input_ids).sum(),)


class CostlyNet(Net):
    """A forward pass takes 1 ms, and a backward pass 10."""

    def __init__(self, spend):
        super().__init__()
        self.spend = spend

    def forward(self, input_ids):
        return (Costly.apply(self.layer(input_ids), self.spend).sum(),)


def new_trainer(timer, model=None, kind=Trainer, hooks=None, rows=ROWS, **options):
    usual = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    usual |= {"num_train_epochs": 1, "per_device_train_batch_size": 4}
    methods = {name: lambda *_, f=f, **__: f() and None for name, f in (hooks or {}).items()}
    return kind(
        CostlyNet(timer.spend) if model is None else model,
        transformers.TrainingArguments("out", **usual | options),
        train_dataset=rows,
        eval_dataset=ROWS,
        callbacks=[TimerCallback(timer), type("Hooks", (transformers.TrainerCallback,), methods)],
    )


def test_a_rollout_in_eval_mode_is_part_of_the_forward_pass(clocked):
    class Rollout(Trainer):
        def compute_loss(self, model, inputs, **_):
            with torch.no_grad():
                for _ in range(4):
                    model.eval()(**inputs)
            return model.train()(**inputs)[0] + model.forward(**inputs)[0]

    new_trainer(clocked, kind=Rollout).train()
    assert spent_ms(clocked) == {"forward": 24, "backward": 80, "step": 104}
    assert (step_numbers(clocked), clocked.summary().counts) == ([0, 1, 2, 3], {"samples": 15})


def test_a_training_step_with_passes_and_an_optimizer_of_its_own(clocked):
    class Adversarial(Trainer):
        def training_step(self, model, inputs, *args):
            model(**inputs)[0].backward()
            own.step()
            return super().training_step(model, inputs, *args)

    trainer = new_trainer(clocked, kind=Adversarial)
    own = torch.optim.SGD(trainer.model.parameters(), lr=0.1)
    own.register_step_post_hook(lambda *_: clocked.spend(100))
    trainer.train()
    assert spent_ms(clocked) == {"forward": 8, "backward": 80, "optimizer": 400, "step": 488}


def test_a_region_around_both_passes_leaves_the_backward_pass_out(clocked):
    class Timed(Trainer):
        def training_step(self, *args):
            with clocked("mine"):
                loss = super().training_step(*args)
                clocked.spend(100)
            return loss

    new_trainer(clocked, kind=Timed).train()
    assert spent_ms(clocked) == {"forward": 404, "forward/mine": 404, "backward": 40, "step": 444}
    assert clocked.summary()["step"].host_ms.self_total == pytest.approx(0, abs=1e-6)


def test_an_optimizer_that_is_compiled_stays_one_graph(timer):
    class Compiling(Trainer):
        def training_step(self, *args):
            loss = super().training_step(*args)
            update()
            return loss

    torch._dynamo.reset()
    graphs, trainer = [], new_trainer(timer, Net(), Compiling)
    own = torch.optim.SGD(trainer.model.parameters(), lr=0.1)
    update = torch.compile(lambda: own.step(), backend=lambda g, _: graphs.append(g) or g)
    trainer.train()
    assert (len(graphs), counts(timer)["step"]) == (1, 4)


@pytest.mark.gpu
def test_on_a_real_gpu_a_kernel_counts_in_the_section_that_launched_it(timer):
    class Heavy(Net):
        def forward(self, input_ids):
            torch.cuda._sleep(100_000_000)  # 50 ms at 2 GHz
            return super().forward(input_ids)

    new_trainer(timer, Heavy(), use_cpu=False, fp16=True, num_train_epochs=3).train()
    summary = timer.summary()
    assert summary["forward"].gpu_ms.measured == summary["backward"].gpu_ms.measured > 0
    assert summary["forward"].gpu_ms.p50 > 30 > summary["backward"].gpu_ms.p50
    assert summary.counts == {"samples": 45}


def test_what_another_callback_does_is_no_wait_for_data_and_no_forward_pass(clocked):
    def sample():
        trainer.model.eval()(torch.ones(2))

    hooks = dict.fromkeys(("on_epoch_begin", "on_step_begin", "on_step_end"), sample)
    trainer = new_trainer(clocked, hooks=hooks)
    trainer.train()
    assert spent_ms(clocked) == {"forward": 4, "backward": 40, "step": 52}


def test_evaluations_and_saves_that_no_flag_announces(clocked, logdir):
    def meddle():
        trainer.evaluate({"one": ROWS, "two": ROWS})
        trainer.predict(ROWS)
        trainer.save_model()

    trainer = new_trainer(clocked, hooks={"on_step_end": meddle}, eval_on_start=True, max_steps=2)
    trainer.train()
    assert counts(clocked).items() >= {"step": 2, "eval": 5, "eval/step": 14, "save": 2}.items()
    assert spent_ms(clocked).items() >= {"step": 22, "eval": 14, "eval/forward": 14}.items()
    clocked.close()
    assert only_run(logdir)


def test_an_error_that_a_callback_catches_ends_only_its_phase(clocked):
    def evaluate():
        with pytest.raises(RuntimeError, match="shapes"):
            trainer.evaluate([{"input_ids": torch.ones(3)}])

    trainer = new_trainer(clocked, hooks={"on_step_begin": evaluate})
    trainer.train()
    assert (spent_ms(clocked)["step"], clocked.summary()["eval"].raised) == (44, 4)


def test_the_search_for_a_batch_size_restarts_training(clocked, logdir):
    class Hungry(CostlyNet):
        def forward(self, input_ids):
            if len(input_ids) > 3:
                raise RuntimeError("CUDA out of memory.")
            return super().forward(input_ids)

    new_trainer(clocked, Hungry(clocked.spend), auto_find_batch_size=True).train()
    summary = clocked.summary()
    assert (summary["step"].count, summary["step"].raised) == (6, 1)
    assert summary.counts == {"samples": 15}
    clocked.close()
    assert len(runs(logdir)) == 2


@pytest.mark.parametrize("fails", [True, False])
def test_training_leaves_no_trace(clocked, fails):
    trainer = new_trainer(clocked, hooks={"on_optimizer_step": lambda: 1 / (not fails)})
    backward = torch.autograd.backward
    try:
        trainer.train()
    except ZeroDivisionError:
        assert fails
    repeat(clocked, "after")
    assert clocked.summary()["after"].parent is None
    assert not {"training_step", "backward"} & {*vars(trainer), *vars(trainer.accelerator)}
    assert torch.autograd.backward is backward


def test_a_stream_that_ends_within_an_accumulation(clocked):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(ROWS)

    trainer = new_trainer(clocked, rows=Stream(), max_steps=4, gradient_accumulation_steps=3)
    if trainer.train().metrics["epoch"] > 3:
        pytest.skip("this Trainer makes no update of a stream's last batches")
    assert (step_numbers(clocked), clocked.summary().counts) == ([0, 1, 2, 3], {"samples": 30})


def test_tokens_are_counted_from_where_a_resume_begins(timer):
    options = {"include_num_input_tokens_seen": "all", "gradient_accumulation_steps": 2}
    new_trainer(timer, Net(), save_strategy="steps", save_steps=1, **options).train()
    assert timer.summary().counts == {"samples": 15, "tokens": 30}
    timer.reset()
    new_trainer(timer, Net(), **options).train(resume_from_checkpoint="out/checkpoint-1")
    assert timer.summary().counts == {"samples": 7, "tokens": 14}


def test_what_the_program_counts_itself_is_not_counted_twice(clocked):
    hooks = {"on_step_end": lambda: clocked.count(tokens=100)}
    new_trainer(clocked, hooks=hooks, include_num_input_tokens_seen="all").train()
    assert clocked.summary().counts == {"samples": 15, "tokens": 400}


def test_a_compiled_model_has_all_sections(timer):
    model = USES["compile"](Net(), torch.ones(4, 2))
    new_trainer(timer, model, rows=ROWS[:8], remove_unused_columns=False).train()
    assert counts(timer) == dict.fromkeys(("step", "data", "forward", "backward", "optimizer"), 2)


def test_the_model_and_the_callback_stay_fit_while_they_train(timer):
    def use_all():
        for use in USES:
            assert_fit(trainer.model, use)
        assert copy.deepcopy(callback := trainer.callback_handler.callbacks[1]) is not callback
        assert isinstance(pickle.loads(pickle.dumps(callback)), TimerCallback)

    trainer = new_trainer(timer, Net(), hooks={"on_step_begin": use_all}, max_steps=1)
    trainer.train()
    assert counts(timer) == dict.fromkeys(("step", "data", "forward", "backward", "optimizer"), 1)
