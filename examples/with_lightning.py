"""python examples/with_lightning.py"""

import lightning
from torch import Tensor
from toy import Classifier, batches, report

from adacn_cuda import AdaCN, AdaCubic
from adacn_cuda.adapters.lightning import AdaCubicCallback, DiagnosticsCallback


class Task(lightning.LightningModule):
    def __init__(self, kind: type[AdaCN | AdaCubic]) -> None:
        super().__init__()
        self.kind, self.model = kind, Classifier()

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        loss = self.model(**batch)["loss"]
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> AdaCN | AdaCubic:
        return self.kind(self.parameters())


for task in (Task(AdaCN), Task(AdaCubic)):
    lightning.Trainer(
        callbacks=[AdaCubicCallback() if task.kind is AdaCubic else DiagnosticsCallback()],
        accumulate_grad_batches=2,
        max_epochs=1,
        devices=1,
        logger=False,
        enable_checkpointing=False,
    ).fit(task, batches())
    report(task.kind.__name__, task.model)
