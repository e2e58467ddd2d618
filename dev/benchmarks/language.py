"""The language project against Hugging Face's Trainer and TRL, and against a plain loop."""

import csv
import importlib.util
import json
import random
import statistics
from pathlib import Path

from tabulate import tabulate

from toolkit.config import load_config
from toolkit.data import datasets_root
from toolkit.utils import UserError

from .runner import Figures, interleave, ratios, spread
from .trial import Trial

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXT_BATCH = 32
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_BATCH = 8

_MAX_ROUNDS = 3  # A round takes minutes.
_WORDS = ("my", "card", "is", "not", "here", "why", "was", "the", "payment", "late")


def _questions(folder: Path) -> tuple[str, Path]:
    """Banking77's training file, or if that cannot be had, texts of about its lengths."""
    from toolkit_language.data.standard import banking77_train

    try:
        return "Banking77", banking77_train(load_config("language/banking77"))
    except UserError:
        generator = random.Random(0)
    with (folder / "questions.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "category"])
        for index in range(10_003):
            length = min(round(3 + generator.lognormvariate(2.15, 0.72)), 96)
            writer.writerow([" ".join(generator.choices(_WORDS, k=length)), index % 77])
    return "generated texts", folder / "questions.csv"


def classification(folder: Path, rounds: int) -> Figures | None:
    """MiniLM in float32, at batch 32. Each trial draws a seed, and so other batches."""
    if not all(map(importlib.util.find_spec, ("transformers", "accelerate"))):
        print("text: skipped, since it needs the extras `language` and `bench`.")
        return None
    from toolkit_language.models import repository

    try:
        repository.load_config(MODEL)
    except UserError as error:
        print(f"text: skipped. {error}")
        return None
    name, path = _questions(folder)
    data = str(path)
    entries = {
        "toolkit, `classify`": ("text_ours", Trial("classify", data, steps=100)),
        "toolkit, `banking77`": ("text_ours", Trial("banking77", data, steps=100)),
        "Trainer": ("with_trainer", Trial("default", data, steps=30)),
        # Its batches go from long to short in cycles of 50, so it is timed for a whole cycle.
        "Trainer, grouped by length": ("with_trainer", Trial("grouped", data, steps=50)),
    }
    results = interleave(entries, min(rounds, _MAX_ROUNDS))
    peers = list(results.values())[2:]
    rates = {who: _rate(figures, "steps_per_s", TEXT_BATCH) for who, figures in results.items()}
    rows = [
        [
            *(who, f"{rates[who]:.0f}", f"{_rate(figures, 'steps_per_cpu_s', TEXT_BATCH):.0f}"),
            *(spread(ratios(figures, peer)) for peer in peers),
        ]
        for who, figures in results.items()
    ]
    headers = [name, "samples/s", "per CPU second", "over the Trainer", "over it, grouped"]
    print(tabulate(rows, headers, "github", disable_numparse=True))
    return {"samples_per_s": rates}


def chat(folder: Path, rounds: int) -> Figures | None:
    """SmolLM2 in float32, at batch 8, on `e2e/train.jsonl` or on conversations of its lengths."""
    if not importlib.util.find_spec("trl"):
        print("chat: skipped, since it needs the extra `bench`.")
        return None
    path = datasets_root(load_config("language/chat")) / "e2e/train.jsonl"
    if not path.exists():
        path, generator = folder / "generated.jsonl", random.Random(0)
        with path.open("w") as file:
            for _ in range(1000):
                lengths = {
                    "user": generator.randint(20, 50),
                    "assistant": generator.randint(15, 45),
                }
                messages = [
                    {"role": role, "content": " ".join(generator.choices(_WORDS, k=length))}
                    for role, length in lengths.items()
                ]
                print(json.dumps({"messages": messages}), file=file)
    entries = {
        "toolkit, `chat`": ("text_ours", Trial("chat", str(path), steps=20)),
        "TRL's SFTTrainer": ("with_trl", Trial("default", str(path), steps=7)),
    }
    results = interleave(entries, min(rounds, _MAX_ROUNDS))
    rates = {who: _rate(figures, "steps_per_s", CHAT_BATCH) for who, figures in results.items()}
    *_, peer = results.values()
    rows = [
        [who, f"{rates[who]:.2f}", spread(ratios(each, peer)), f"{_rate(each, 'memory'):,.0f}"]
        for who, each in results.items()
    ]
    headers = [path.name, "samples/s", "over TRL", "peak MiB"]
    print(tabulate(rows, headers, "github", disable_numparse=True))
    return {"samples_per_s": rates}


def small_gpt(folder: Path) -> Trial:
    """The model and the batch of `language/shakespeare`, on random text of 65 characters."""
    characters = [chr(code) for code in range(48, 48 + 65)]
    (folder / "text.txt").write_text("".join(random.Random(0).choices(characters, k=1_000_000)))
    return Trial("shakespeare", str(folder / "text.txt"), steps=100)


def gpt(folder: Path, rounds: int) -> None:
    trial = small_gpt(folder)
    results = interleave({name: (name, trial) for name in ("text_ours", "plain_gpt")}, rounds)
    ours, plain = (
        f"{1000 / _rate(each, 'steps_per_s'):.1f} ({1000 / _rate(each, 'steps_per_cpu_s'):.1f} CPU)"
        for each in results.values()
    )
    ratio = spread(ratios(*results.values()))
    print(f"ms per step of the small GPT: toolkit {ours}, plain loop {plain}; {ratio}× the speed")


def _rate(figures: list[Figures], name: str, batch: int = 1) -> float:
    return batch * float(statistics.median(each[name] for each in figures))
