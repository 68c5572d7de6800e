import pytest

from tests.client.support import counts, only_run

transformers = pytest.importorskip("transformers")
import torch  # noqa: E402

from gpumond.client.integrations.transformers import TimerCallback  # noqa: E402
from tests.client.models import SlowData  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

DATA = SlowData({"input_ids": torch.arange(4), "labels": torch.arange(4)})


def new_trainer(timer, model=None, **options):
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=8, n_positions=4)
    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        num_train_epochs=2,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=2,
        **options,
    )
    return transformers.Trainer(
        model or transformers.GPT2LMHeadModel(config),
        arguments,
        train_dataset=DATA,
        eval_dataset=DATA,
        callbacks=[TimerCallback(timer)],
    )


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_sections_phases_and_accumulation(timer, logdir, strategy):
    options = {f"{what}_strategy": strategy for what in ("eval", "save", "logging")}
    options |= {"eval_steps": 2, "save_steps": 2, "logging_steps": 1}
    trainer = new_trainer(timer, gradient_accumulation_steps=2, **options)
    trainer.train()
    assert counts(timer) == {
        "step": 4,
        "data": 4,
        "forward": 8,
        "backward": 8,
        "optimizer": 4,
        "eval": 2,
        "save": 2,
        "eval/step": 4,
        "eval/data": 4,
        "eval/forward": 4,
    }
    assert timer.summary()["data"].host_ms.mean >= 19
    assert not trainer.model._forward_hooks
    timer.close()
    assert only_run(logdir)


def test_a_resume_goes_on_at_the_trainers_step(timer):
    new_trainer(timer, save_steps=5).train()
    timer.reset()
    new_trainer(timer, save_strategy="no").train(resume_from_checkpoint="out/checkpoint-5")
    assert [each.step for each in timer.history() if each.path == "step"] == [5, 6, 7]


def test_training_again_after_an_interruption_counts_once(timer):
    class Interrupt(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            raise KeyboardInterrupt

    trainer = new_trainer(timer, save_strategy="no")
    trainer.add_callback(Interrupt)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    new_trainer(timer, trainer.model, save_strategy="no").train()
    assert counts(timer) == dict.fromkeys(("step", "data", "forward", "backward", "optimizer"), 9)
    assert timer.summary()["step"].host_ms.measured == 8


def test_logging_and_evaluating_from_another_callback_splits_no_step(timer, logdir):
    class Meddler(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            trainer.log({"mine": 1})
            trainer.evaluate()

    trainer = new_trainer(timer, save_strategy="no", max_steps=3)
    trainer.add_callback(Meddler)
    trainer.train()
    timer.close()
    assert counts(timer).items() >= {"step": 3, "forward": 3, "eval": 3, "eval/forward": 6}.items()
    assert only_run(logdir)
