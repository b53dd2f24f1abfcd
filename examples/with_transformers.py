"""python examples/with_transformers.py OUTPUT_FOLDER"""

import sys

from toy import Classifier, dataset, report
from transformers import Trainer, TrainingArguments

from adacn_cuda import AdaCN
from adacn_cuda.adapters.transformers import AdaCubicTrainer

arguments = TrainingArguments(sys.argv[1], num_train_epochs=1, gradient_accumulation_steps=2)

model = Classifier()
adacn = AdaCN, {"lr": 0.2}  # `learning_rate` in the arguments does not reach it
Trainer(model, arguments, train_dataset=dataset(), optimizer_cls_and_kwargs=adacn).train()
report("AdaCN", model)

model = Classifier()
AdaCubicTrainer(model, arguments, train_dataset=dataset()).train()
report("AdaCubic", model)
