"""Each trainer gives the plain loop's weights."""

import os

import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from helpers import assert_same, relative_error
from torch import nn
from torchmetrics import MeanMetric

from adacn_cuda import AdaCN, AdaCubic
from adacn_cuda.adapters.lightning import AdaCubicCallback
from adacn_cuda.adapters.transformers import AdaCubicTrainer

OPTIONS = {AdaCN: {"lr": 0.1}, AdaCubic: {"seed": 0, "hessian_every": 2}}
BATCH = 4
matrix = pytest.mark.parametrize(
    ("cls", "accumulate", "mixed"),
    [(cls, *rest) for cls in OPTIONS for rest in [(1, False), (2, False), (2, True)]],
)


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    environment = dict(os.environ)
    yield
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    os.environ.clear()
    os.environ.update(environment)


def dataset():
    x = torch.randn(32, 5, generator=torch.Generator().manual_seed(0))
    return [{"x": row, "labels": (row.sum() > 0).long()} for row in x]


def loader(batch=BATCH):
    return torch.utils.data.DataLoader(dataset(), batch)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.layers = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2))

    def optimizer(self, cls):
        """Weights before biases, as Trainer has them: AdaCubic's probes go by that order."""
        return cls(sorted(self.parameters(), key=lambda p: -p.ndim), **OPTIONS[cls])

    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.layers(x), labels)}


def plain(cls, accumulate=1, mixed=False, epochs=1):
    model, losses, batches = Net(), [], list(loader()) * epochs
    optimizer = model.optimizer(cls)

    def loss(batch):
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            return model(**batch)["loss"] / accumulate

    for start in range(0, len(batches), accumulate):
        parts = [lambda batch=batch: loss(batch) for batch in batches[start : start + accumulate]]
        if cls is AdaCubic:
            losses.append(optimizer.step(parts).item())
        else:
            total = sum(part() for part in parts)
            total.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(total.item())
    return list(model.parameters()), losses


class Module(lightning.LightningModule):
    def __init__(self, cls):
        super().__init__()
        self.cls, self.net, self.mean, self.seen = cls, Net(), MeanMetric(), []

    def training_step(self, batch, batch_idx):
        loss = self.net(**batch)["loss"]
        self.mean.update(loss.detach())
        self.log("loss", loss, on_epoch=True, batch_size=BATCH)
        return {"loss": loss, "index": batch_idx}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen.append(outputs)

    def configure_optimizers(self):
        return self.net.optimizer(self.cls)


def fit(cls, epochs=1, checkpoint=None, adapter=True, data=None, **options):
    module = Module(cls)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=[AdaCubicCallback()] if cls is AdaCubic and adapter else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(module, data or loader(), ckpt_path=checkpoint)
    return trainer, module


@matrix
def test_lightning(cls, accumulate, mixed):
    precision = "bf16-mixed" if mixed else "32-true"
    trainer, module = fit(cls, accumulate_grad_batches=accumulate, precision=precision)
    weights, losses = plain(cls, accumulate, mixed)
    assert relative_error(module.parameters(), weights) < 1e-6
    assert trainer.global_step == len(losses)
    mean = pytest.approx(sum(losses) / len(losses))
    assert trainer.callback_metrics["loss_epoch"].item() == mean
    assert module.mean.compute().item() == mean
    if accumulate == 1:
        assert [(o["index"], o["loss"].item()) for o in module.seen] == list(enumerate(losses))
    assert "backward" not in vars(module) and "training_step" not in vars(trainer.strategy)


@pytest.mark.parametrize("cls", OPTIONS)
def test_lightning_resumes(cls, tmp_path):
    fit(cls)[0].save_checkpoint(tmp_path / "saved.ckpt")
    _, module = fit(cls, 2, tmp_path / "saved.ckpt")
    assert_same(list(module.parameters()), plain(cls, epochs=2)[0])


@pytest.mark.parametrize("accumulate", [1, 2])
def test_stock_lightning_names_the_adapter(accumulate):
    with pytest.raises(RuntimeError, match=r"adapters\.lightning"):
        fit(AdaCubic, adapter=False, accumulate_grad_batches=accumulate)
    with pytest.raises(ValueError, match="gradient_clip_val"):
        fit(AdaCubic, gradient_clip_val=1.0)


def train(cls, folder, kind=None, checkpoint=None, **options):
    class InOrder(kind or (AdaCubicTrainer if cls is AdaCubic else transformers.Trainer)):
        def _get_train_sampler(self, *args):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    defaults = {"per_device_train_batch_size": BATCH, "num_train_epochs": 1, "logging_steps": 1}
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, lr_scheduler_type="constant", max_grad_norm=0, save_steps=3,
        disable_tqdm=True, **defaults | options,
    )  # fmt: skip
    trainer = InOrder(
        Net(),
        arguments,
        train_dataset=dataset(),
        optimizer_cls_and_kwargs=(cls, dict(OPTIONS[cls])),
    )
    trainer.train(checkpoint)
    return trainer


@matrix
@pytest.mark.filterwarnings("error:.*lr_scheduler", "error:.*optimizer.step")
def test_hugging_face(cls, accumulate, mixed, tmp_path):
    trainer = train(cls, tmp_path, gradient_accumulation_steps=accumulate, bf16=mixed)
    weights, losses = plain(cls, accumulate, mixed)
    assert relative_error(trainer.model.parameters(), weights) < 1e-6
    logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert logged == pytest.approx(losses, abs=1e-4)


@pytest.mark.parametrize("cls", OPTIONS)
def test_hugging_face_resumes(cls, tmp_path):
    straight = train(cls, tmp_path).model
    resumed = train(cls, tmp_path, checkpoint=str(tmp_path / "checkpoint-3")).model
    assert_same(list(resumed.parameters()), list(straight.parameters()))


def test_stock_trainer_names_the_adapter(tmp_path):
    with pytest.raises(TypeError, match=r"adapters\.transformers"):
        train(AdaCubic, tmp_path, kind=transformers.Trainer)


@pytest.mark.parametrize(("accumulate", "mixed"), [(1, False), (2, True)])
def test_accelerate(accumulate, mixed, tmp_path):
    accelerator = Accelerator(
        cpu=True, gradient_accumulation_steps=accumulate, mixed_precision="bf16" if mixed else "no"
    )
    model = Net()
    model, optimizer = accelerator.prepare(model, AdaCN(model.parameters(), **OPTIONS[AdaCN]))
    for i, batch in enumerate(loader()):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
        if i == 3:
            accelerator.save_state(tmp_path)
            optimizer.state.clear()
            accelerator.load_state(tmp_path)
    assert relative_error(model.parameters(), plain(AdaCN, accumulate, mixed)[0]) < 1e-6
