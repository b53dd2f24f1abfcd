"""AdaCubic's Hessian probes under trl's SFTTrainer. examples/with_trl.py has the defaults."""

import pytest

from adacn_cuda import AdaCubic
from adacn_cuda.adapters.transformers import AdaCubicTrainer, causal_lm_loss
from tests.support.trainers import language_model

pytestmark = pytest.mark.integration


@pytest.mark.filterwarnings("ignore:`compute_loss_func` is deprecated")
def test_the_fused_loss_is_refused_and_the_way_out_works(tmp_path):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    class Tuner(AdaCubicTrainer, SFTTrainer): ...

    def train(**options):
        trainer = Tuner(
            language_model(tmp_path / "model"),
            SFTConfig(tmp_path, max_steps=6, logging_steps=1, use_cpu=True, bf16=False),
            train_dataset=Dataset.from_dict({"text": ["one more than 1 is 2 ."]}),
            peft_config=LoraConfig(r=2),
            optimizer_cls_and_kwargs=(AdaCubic, {"hessian_every": 2}),
            **options,
        )
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    with pytest.raises(RuntimeError, match=r"hessian_every=None.*causal_lm_loss"):
        train()
    losses = train(compute_loss_func=causal_lm_loss)
    assert losses[-1] < losses[0]
