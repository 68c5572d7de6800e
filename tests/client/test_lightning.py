import pickle

import pytest

from tests.client.support import counts, only_run, repeat

lightning = pytest.importorskip("lightning")
import torch  # noqa: E402

from gpumond.client.integrations.lightning import TimerCallback  # noqa: E402
from tests.client.models import SlowData  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

DATA = SlowData(torch.ones(2))


class Model(lightning.LightningModule):
    fail_at = None

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        if self.global_step == self.fail_at:
            raise ValueError("boom")
        return self.layer(batch).sum()

    def validation_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(timer, model=None, resume=None, accelerator="cpu", **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator=accelerator, devices=1, callbacks=[TimerCallback(timer)], **quiet, **options
    )
    loader = torch.utils.data.DataLoader(DATA)
    trainer.fit(model or Model(), loader, loader, ckpt_path=resume)
    return trainer


@pytest.mark.parametrize("interval", [1.0, 2])
def test_sections_phases_and_accumulation(timer, logdir, interval):
    trainer = fit(timer, max_epochs=2, accumulate_grad_batches=2, val_check_interval=interval)
    evaluations = 2 if interval == 1.0 else 4
    found = counts(timer)
    assert found.pop("save") >= 2
    assert found == {
        "step": 4,
        "data": 8,
        "forward": 8,
        "backward": 8,
        "optimizer": 4,
        "eval": evaluations,
        "sanity_check": 1,
        **{f"eval/{label}": 4 * evaluations for label in ("step", "data", "forward")},
        **{f"sanity_check/{label}": 2 for label in ("step", "data", "forward")},
    }
    assert timer.summary()["data"].host_ms.mean >= 9
    assert pickle.loads(pickle.dumps(trainer.callbacks[0]))
    timer.close()
    assert only_run(logdir)


@pytest.mark.gpu
def test_on_a_gpu_a_kernel_counts_in_the_section_that_launched_it(timer, logdir):
    class Heavy(Model):
        def training_step(self, batch):
            torch.cuda._sleep(100_000_000)  # 50 ms at 2 GHz
            return super().training_step(batch)

    fit(timer, Heavy(), accelerator="gpu", max_epochs=5)
    summary = timer.summary()
    assert summary["forward"].gpu_ms.measured == 20
    assert summary["forward"].gpu_ms.p50 > 30 > summary["backward"].gpu_ms.p50
    assert summary["forward"].host_ms.p50 < 30
    timer.close()
    assert "gpu" in only_run(logdir).name


def test_a_resume_goes_on_at_lightnings_step(timer):
    checkpoint = fit(timer, max_epochs=1).checkpoint_callback.best_model_path
    timer.reset()
    timer.step(900)
    fit(timer, resume=checkpoint, max_epochs=2)
    assert [each.step for each in timer.history() if each.path == "forward"] == [4, 5, 6, 7]


def test_manual_optimization(timer):
    class Manual(Model):
        def training_step(self, batch):
            self.manual_backward(self.layer(batch).sum())
            self.optimizers().step()

    model = Manual()
    model.automatic_optimization = False
    fit(timer, model, max_epochs=1, limit_val_batches=0, enable_checkpointing=False)
    assert counts(timer) == dict.fromkeys(("step", "data", "forward", "backward", "optimizer"), 4)


def test_an_exception_closes_what_was_open(timer):
    model = Model()
    model.fail_at = 1
    with pytest.raises(ValueError, match="boom"):
        fit(timer, model, max_epochs=1)
    repeat(timer, "after")
    assert (timer.summary()["after"].parent, timer.summary()["step"].raised) == (None, 1)
