"""Fine-tunes distilgpt2 through Hugging Face's Trainer with each optimizer, on Penn Treebank.

python -m bench.finetune FOLDER_WITH_PTB
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from adacn_cuda import AdaCN, AdaCubic
from adacn_cuda.adapters.transformers import AdaCubicTrainer

MODEL, LENGTH, BATCH, HELD_OUT = "distilbert/distilgpt2", 64, 4, 32
RUNS: dict[str, tuple[type[Trainer], Any]] = {
    "AdamW": (Trainer, (torch.optim.AdamW, {"lr": 5e-5, "fused": True})),
    "AdaCN": (Trainer, (AdaCN, {"lr": 0.03})),
    "AdaCubic": (AdaCubicTrainer, (AdaCubic, {"hessian_every": 10, "hessian_beta": 0.9})),
}


def examples(folder: Path, split: str, count: int) -> list[dict[str, Tensor]]:
    text = next(folder.rglob(f"ptb.{split}.txt")).read_text()[: count * LENGTH * 8]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"])
    return [{"input_ids": row, "labels": row} for row in tokens.unfold(0, LENGTH, LENGTH)[:count]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.finetune", description=__doc__)
    parser.add_argument("data", type=Path, help="holds ptb.train.txt and ptb.valid.txt")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    if not any(args.data.rglob("ptb.train.txt")):
        parser.error(f"there is no ptb.train.txt under {args.data}")
    train = examples(args.data, "train", args.steps * BATCH)
    held_out, lines = examples(args.data, "valid", HELD_OUT), []
    for name, (kind, optimizer) in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            arguments = TrainingArguments(
                folder, per_device_train_batch_size=BATCH, max_steps=args.steps, save_strategy="no"
            )
            trainer = kind(
                AutoModelForCausalLM.from_pretrained(MODEL),
                arguments,
                train_dataset=train,
                eval_dataset=held_out,
                optimizer_cls_and_kwargs=optimizer,
            )
            before, start = trainer.evaluate()["eval_loss"], time.perf_counter()
            trainer.train()
            seconds, after = time.perf_counter() - start, trainer.evaluate()["eval_loss"]
        lines.append(f"{name:9} held-out loss {before:.3f} -> {after:.3f} in {seconds:.0f} s")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
