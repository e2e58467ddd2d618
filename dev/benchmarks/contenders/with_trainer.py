"""Hugging Face's Trainer, as its guide to text classification sets it up."""

import csv
import dataclasses
import secrets
from typing import Any

import transformers
from transformers import Trainer, TrainerCallback, TrainingArguments

from dev.benchmarks.language import MODEL, TEXT_BATCH
from dev.benchmarks.trial import DEVICE, Clock, Trial


def train(trial: Trial) -> None:
    with open(trial.data, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    classes = sorted({row["category"] for row in rows})
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    dataset = [
        {**tokenizer(row["text"], truncation=True), "labels": classes.index(row["category"])}
        for row in rows
    ]
    kind, clock = transformers.AutoModelForSequenceClassification, Clock(trial)

    class Tick(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            clock.tick()

    grouping: dict[str, Any] = {"train_sampling_strategy": "group_by_length"}
    if grouping.keys().isdisjoint(field.name for field in dataclasses.fields(TrainingArguments)):
        grouping = {"group_by_length": True}  # transformers 4
    arguments = TrainingArguments(
        trial.folder,
        per_device_train_batch_size=TEXT_BATCH,
        use_cpu=DEVICE == "cpu",
        report_to="none",
        seed=secrets.randbelow(2**31),
        **(grouping if trial.workload == "grouped" else {}),
    )
    model = kind.from_pretrained(MODEL, num_labels=len(classes))
    Trainer(
        model, arguments, train_dataset=dataset, processing_class=tokenizer, callbacks=[Tick()]
    ).train()
