"""The module and the data module under a user's own Trainer."""

import copy

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader, TensorDataset

import revgen
from tests.models import random_images

IMAGES = random_images(100, (1, 2, 2))


class Record(Callback):
    def __init__(self):
        self.rates, self.weights = [], []

    def on_train_batch_end(self, trainer, module, *_):
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])
        self.weights.append(flat(module.model))


def flat(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def fit(data=None, callbacks=(), ckpt_path=None, **arguments):
    module, record = (
        revgen.ReversalModule(revgen.ImageModel.for_images(IMAGES, [8]), lr=0.01),
        Record(),
    )
    trainer = Trainer(
        accelerator="cpu", callbacks=[record, *callbacks], enable_progress_bar=False, **arguments
    )
    trainer.fit(module, data or revgen.ImageDataModule(IMAGES, batch_size=4), ckpt_path=ckpt_path)
    return module, record, trainer


@pytest.mark.parametrize("limit", [{"max_steps": 24}, {"max_epochs": 1}], ids=str)
def test_the_trainers_limit_shapes_the_rate(limit, monkeypatch):
    monkeypatch.setattr("revgen.training.module.WARM_UP_UPDATES", 8)
    _, record, trainer = fit(**limit)
    peak = record.rates.index(max(record.rates))
    assert record.rates[peak] == pytest.approx(0.01)
    assert max(record.rates[0], record.rates[-1]) < 0.0013
    assert record.rates[peak:] == sorted(record.rates[peak:], reverse=True)
    assert trainer.callback_metrics["val/loss"].isfinite()


def test_a_time_limit_shapes_the_rate(monkeypatch):
    """The clock here moves by a second with each update."""
    monkeypatch.setattr("lightning.pytorch.callbacks.Timer.time_elapsed", lambda *_: len(updates))
    updates, step = [], revgen.ReversalModule.optimizer_step
    monkeypatch.setattr(
        revgen.ReversalModule, "optimizer_step", lambda *a: (step(*a), updates.append(1))
    )
    timed = fit(max_time={"seconds": 12})[1].rates
    assert timed == pytest.approx(fit(max_steps=12)[1].rates)


def test_the_average_weighs_updates_by_a_power_and_forgets_the_first_weights():
    module, record, _ = fit(max_steps=12)
    shares = (torch.arange(13.0) / 12).pow(9).diff()
    torch.testing.assert_close(flat(module.average), shares @ torch.stack(record.weights))


def test_a_users_loader_of_labelled_images_works():
    loader = DataLoader(TensorDataset(torch.tensor(IMAGES), torch.zeros(100)), batch_size=10)
    assert fit(loader, max_steps=3)[2].global_step == 3


@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true"])
def test_other_precisions_train(precision):
    module, record, _ = fit(max_steps=3, precision=precision, gradient_clip_val=0.5)
    assert record.weights[-1].isfinite().all()
    assert not torch.equal(record.weights[0], record.weights[-1])
    assert module.average.sample(2).shape == (2, 1, 2, 2)


def test_a_users_trainer_resumes_its_own_checkpoint():
    save = ModelCheckpoint("kept", "{step}", every_n_train_steps=3, save_top_k=-1)
    whole = fit(max_steps=8, callbacks=[save])[0]
    resumed = fit(max_steps=8, ckpt_path="kept/step=3.ckpt")[0]
    assert torch.equal(flat(whole.average), flat(resumed.average))


def test_a_precision_below_float32_is_refused():
    with pytest.raises(revgen.RevgenError, match="bf16-mixed"):
        fit(max_steps=1, precision="bf16-true")


def test_a_loaded_model_with_new_classes_trains_every_layer(saved_model):
    model = revgen.load(saved_model, "cpu").with_classes(["0", "1"])
    before = copy.deepcopy(model)
    images = torch.tensor(random_images(32, model.shape))
    loader = DataLoader(TensorDataset(images, torch.arange(32) % 2), batch_size=32)
    Trainer(max_steps=1, accelerator="cpu", barebones=True).fit(
        revgen.ReversalModule(model), loader
    )
    assert not any(map(torch.equal, model.parameters(), before.parameters()))


def test_steps_that_the_gradient_scaler_leaves_out_count_as_skipped():
    scaler = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    poison = LambdaCallback(
        on_after_backward=lambda _, module: next(module.parameters()).grad.fill_(torch.nan)
    )
    with pytest.raises(revgen.RevgenError, match="diverged at step 10"):
        fit(max_steps=12, plugins=[scaler], callbacks=[poison])
