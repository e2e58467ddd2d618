"""TRL's SFTTrainer with its defaults, but in float32."""

import secrets
from typing import Any

import datasets
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

from dev.benchmarks.language import CHAT_BATCH, CHAT_MODEL
from dev.benchmarks.trial import DEVICE, Clock, Trial


def train(trial: Trial) -> None:
    clock = Clock(trial)

    class Tick(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            clock.tick()

    arguments = SFTConfig(
        trial.folder,
        per_device_train_batch_size=CHAT_BATCH,
        use_cpu=DEVICE == "cpu",
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        report_to="none",
        seed=secrets.randbelow(2**31),
    )
    dataset = datasets.Dataset.from_json(trial.data, cache_dir=trial.folder)
    SFTTrainer(CHAT_MODEL, arguments, train_dataset=dataset, callbacks=[Tick()]).train()
