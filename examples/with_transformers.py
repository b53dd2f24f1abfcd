"""python examples/with_transformers.py OUTPUT_FOLDER"""

import sys

from toy import Classifier, dataset, report
from transformers import TrainingArguments

from adacn_cuda.adapters.transformers import AdaCNTrainer, AdaCubicTrainer

arguments = TrainingArguments(
    sys.argv[1], num_train_epochs=1, gradient_accumulation_steps=2, logging_steps=32
)
for name, kind in (("AdaCN", AdaCNTrainer), ("AdaCubic", AdaCubicTrainer)):
    model = Classifier()
    kind(model, arguments, train_dataset=dataset()).train()
    report(name, model)
