"""Trainers get our callback for as long as they run, and Accelerate's loops are plain ones."""

import pytest

from gpumond.logs.reader import find_runs
from tests.client.support import calls, logged, only_run, run_program

LIGHTNING = """
    import os, lightning, torch
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)
        def training_step(self, batch):
            return self.layer(batch).sum()
        validation_step = training_step
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)
    callbacks = []
    if os.environ["OWN"]:
        from gpumond.client.integrations.lightning import TimerCallback
        callbacks.append(TimerCallback())
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, logger=False, callbacks=callbacks
    )
    before = list(trainer.callbacks)
    loader = torch.utils.data.DataLoader(torch.ones(8, 2), batch_size=2)
    trainer.fit(Model(), loader, loader)
    assert trainer.callbacks == before
"""

TRANSFORMERS = """
    import os, torch, transformers
    callbacks = []
    if os.environ["OWN"]:
        from gpumond.client.integrations.transformers import TimerCallback
        callbacks.append(TimerCallback())
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=8, n_positions=4)
    data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 8
    arguments = transformers.TrainingArguments(
        "out", use_cpu=True, report_to=[], num_train_epochs=2, per_device_train_batch_size=2,
        eval_strategy="epoch", save_strategy="epoch",
    )
    model = transformers.GPT2LMHeadModel(config)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, eval_dataset=data, callbacks=callbacks
    )
    before = list(trainer.callback_handler.callbacks)
    if not os.environ["OWN"]:
        trainer.evaluate(data * 5)
    trainer.train()
    if not os.environ["OWN"]:
        trainer.evaluate()
    assert trainer.callback_handler.callbacks == before
"""


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_a_trainer_has_the_figures_of_its_callback_once(framework, tmp_path):
    pytest.importorskip(framework)
    source, found = {"lightning": LIGHTNING, "transformers": TRANSFORMERS}[framework], {}
    for name, own in (("auto", ""), ("own", "1")):
        err = run_program(source, hooked=True, OWN=own, GPUMOND_LOGDIR=name)[1]
        assert "gpumond: Cannot" not in err
        run = find_runs(tmp_path / name)[-1]
        found[name] = calls(run), {point.source for point in logged(run) if point.steps}
    if framework == "transformers":  # the last evaluation lies outside its `train()`
        found["auto"][0]["eval"] -= 1
        found["auto"][0]["data"] -= 1
    assert found["auto"] == (found["own"][0], {framework})
    assert found["own"][1] == {None}
    assert [found["own"][0][path] for path in ("step", "forward", "eval")] == [8, 8, 2]


def test_accelerate_whose_loader_is_a_batch_ahead(tmp_path):
    pytest.importorskip("accelerate")
    run_program(
        """
        import accelerate, torch
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model = torch.nn.Linear(2, 1)
        loaders = [torch.utils.data.DataLoader(torch.ones(16, 2), batch_size=2) for _ in range(2)]
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model, optimizer, training, validation = accelerator.prepare(model, optimizer, *loaders)
        for _ in range(3):
            model.train()
            for x in training:
                with accelerator.accumulate(model):
                    accelerator.backward(model(x).sum())
                    optimizer.step()
                    optimizer.zero_grad()
            model.eval()
            for x in validation:
                with torch.no_grad():
                    model(x)
        accelerator.save_state("state")
        """,
        hooked=True,
    )
    run = only_run(tmp_path / "runs")
    found = calls(run)
    assert [found[path] for path in ("step", "forward", "backward", "optimizer")] == [
        12,
        24,
        24,
        12,
    ]
    assert found["eval"] >= 3 <= found["save"]
    assert (
        sum(p.throughput[""].counts.get("samples", 0) for p in logged(run) if "" in p.throughput)
        == 48
    )
