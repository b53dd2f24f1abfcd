"""accelerate launch examples/with_accelerate.py"""

from accelerate import Accelerator
from toy import Classifier, batches, report

from adacn_cuda import AdaCN, AdaCubic

accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision="bf16")
model = Classifier()
model, optimizer, loader = accelerator.prepare(model, AdaCN(model.parameters()), batches())
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()

report("AdaCN", model)

model = Classifier()
adacubic = AdaCubic(model.parameters())
model, optimizer = accelerator.prepare(model, adacubic)
for batch in loader:
    with accelerator.accumulate(model):  # the closure runs again at the step, so it keeps its batch
        adacubic.accumulate(lambda batch=batch: accelerator.backward(model(**batch)["loss"]))
        optimizer.step()

report("AdaCubic", model)
