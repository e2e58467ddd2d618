"""Evaluators for per-token loss and perplexity, and for a classifier's mistakes."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor
from torch.nn.functional import cross_entropy

from toolkit.evaluation import EVALUATOR_REGISTRY, GatheringEvaluator
from toolkit.utils import Metrics, comm, csv_row, file_io

from .data.corpus import IGNORE, Batch
from .data.tokenizer import Tokenizer

_MISTAKES_KEPT = 1000


@EVALUATOR_REGISTRY.register("perplexity")
class Perplexity(GatheringEvaluator):
    """Reports the mean `loss` in nats over all scored tokens, and its exponential, `perplexity`.

    It takes a batch with `labels` (N, L) and the logits (N, L, V), and also reports `num_tokens`
    and `num_samples`.
    """

    best_metric = "loss"
    lower_is_better = ("loss", "perplexity")

    def select(self, inputs: Batch, outputs: Tensor) -> tuple[Tensor, Tensor]:
        labels = inputs["labels"]
        losses = cross_entropy(outputs.flatten(0, 1).float(), labels.flatten(), reduction="none")
        return losses.view_as(labels).cpu().double().sum(1), (labels != IGNORE).sum(1)

    def compute(self, losses: Tensor, counts: Tensor) -> Metrics:
        loss = losses.sum() / counts.sum()
        return {
            "loss": float(loss),
            "perplexity": float(loss.exp()),
            "num_tokens": int(counts.sum()),
            "num_samples": len(counts),
        }


@dataclass(eq=False)
class Mistakes(GatheringEvaluator):
    """Writes the most confident mistakes as CSV, with their texts as the model saw them."""

    tokenizer: Tokenizer
    classes: list[str]
    folder: Path

    def select(self, inputs: Batch, outputs: Tensor) -> tuple[Tensor, list[list[str]]]:
        """Return each sample's highest probability, and its cells in the file if it is wrong."""
        shares, predicted = outputs.float().softmax(1).max(1)
        columns = inputs["input_ids"].cpu(), inputs["lengths"], inputs["labels"].tolist()
        rows = []
        for tokens, length, label, said in zip(*columns, predicted.tolist(), strict=True):
            cells = []
            if said != label:
                text = self.tokenizer.decode(tokens[:length].tolist())
                cells = [text, self.classes[label], self.classes[said]]
            rows.append(cells)
        return shares, rows

    def compute(self, shares: Tensor, rows: list[list[str]]) -> Metrics:
        if comm.is_main_process():
            order = shares.argsort(stable=True).flip(0).tolist()
            wrong = [index for index in order if rows[index]][:_MISTAKES_KEPT]
            lines = (csv_row([index, *rows[index], f"{shares[index]:.6g}"]) for index in wrong)
            file_io.write_text(
                self.folder / "mistakes.csv",
                "index,text,label,predicted,probability\n" + "".join(lines),
            )
        return {}
