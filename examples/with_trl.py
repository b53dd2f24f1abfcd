"""python examples/with_trl.py OUTPUT_FOLDER [MODEL]

Fine-tunes a language model with LoRA, under trl's SFTTrainer.
"""

import sys
from functools import partial

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from adacn_cuda.adapters.transformers import AdaCNTrainer, AdaCubicTrainer


class AdaCNSFTTrainer(AdaCNTrainer, SFTTrainer):
    pass


class AdaCubicSFTTrainer(AdaCubicTrainer, SFTTrainer):
    pass


folder, model = [*sys.argv[1:], "HuggingFaceTB/SmolLM2-135M-Instruct"][:2]
data = Dataset.from_dict({"text": [f"one more than {n} is {n + 1} ." for n in range(8)]})
arguments = partial(SFTConfig, folder, max_steps=40, bf16=torch.cuda.is_available())

for name, kind, config in (
    ("AdaCN", AdaCNSFTTrainer, arguments(learning_rate=0.02)),  # its rate for fine-tuning
    ("AdaCubic", AdaCubicSFTTrainer, arguments()),
):
    lora = LoraConfig(r=8, target_modules="all-linear")
    trainer = kind(model, config, train_dataset=data, peft_config=lora)
    trainer.train()
    first, *_, last = (entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
    print(f"{name}: first loss {first:.3f}, final loss {last:.3f}")
