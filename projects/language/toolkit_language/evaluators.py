"""Evaluators for per-token loss and perplexity, and for a classifier's mistakes."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from toolkit.evaluation import EVALUATOR_REGISTRY, Evaluator
from toolkit.utils import comm, csv_row, file_io

from .data.corpus import IGNORE
from .data.tokenizer import Tokenizer

_MISTAKES_KEPT = 1000


@EVALUATOR_REGISTRY.register(name="perplexity")
class Perplexity(Evaluator):
    """Reports the mean `loss` in nats over all scored tokens, and its exponential, `perplexity`.

    `process` takes a batch with `labels` (N, L) and `count`, and the logits (N, L, V). `evaluate`
    combines all ranks, and also returns `num_tokens` and `num_samples`.
    """

    best_metric = "loss"
    lower_is_better = ("loss", "perplexity")

    def reset(self) -> None:
        self._total, self._tokens, self._samples = 0.0, 0, 0

    def process(self, inputs: Mapping[str, Any], outputs: Tensor) -> None:
        logits, labels = outputs.flatten(0, 1).float(), inputs["labels"].flatten()
        losses = cross_entropy(logits, labels, ignore_index=IGNORE, reduction="none")
        self._total += float(losses.cpu().sum(dtype=torch.float64))
        self._tokens += inputs["count"]
        self._samples += len(outputs)

    def evaluate(self) -> dict[str, float]:
        parts = comm.all_gather((self._total, self._tokens, self._samples))
        total, tokens, samples = map(sum, zip(*parts, strict=True))
        loss = total / tokens
        perplexity = math.inf if loss > 700 else math.exp(loss)
        return {
            "loss": loss,
            "perplexity": perplexity,
            "num_tokens": tokens,
            "num_samples": samples,
        }


class Mistakes(Evaluator):
    """Writes the most confident mistakes as CSV, with their texts as the model saw them."""

    def __init__(self, tokenizer: Tokenizer, classes: Sequence[str], path: Path) -> None:
        self.tokenizer, self.classes, self.path = tokenizer, classes, path

    def reset(self) -> None:
        self._rows: list[tuple[float, int, str, str, str]] = []
        self._seen = 0

    def process(self, inputs: Mapping[str, Any], outputs: Tensor) -> None:
        shares, predicted = (each.tolist() for each in outputs.float().softmax(1).max(1))
        tokens, names = inputs["input_ids"].cpu(), self.classes
        for row, label in enumerate(inputs["labels"].tolist()):
            if predicted[row] != label:
                text = self.tokenizer.decode(tokens[row, : inputs["lengths"][row]].tolist())
                index = self._seen + row
                self._rows.append((shares[row], index, text, names[label], names[predicted[row]]))
        self._rows = sorted(self._rows, reverse=True)[:_MISTAKES_KEPT]
        self._seen += len(outputs)

    def evaluate(self) -> dict[str, float]:
        rows, start = [], 0
        for own, seen in comm.all_gather((self._rows, self._seen)):
            rows += [(share, start + index, *rest) for share, index, *rest in own]
            start += seen
        if comm.is_main_process():
            table: list[Sequence[Any]] = [("index", "text", "label", "predicted", "probability")]
            table += [(*row[1:], f"{row[0]:.6g}") for row in sorted(rows, reverse=True)]
            file_io.write_text(self.path, "".join(map(csv_row, table[: _MISTAKES_KEPT + 1])))
        return {}
