"""Text classification: one label for each text."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.config import CfgNode
from toolkit.data import BatchPlan
from toolkit.modeling import evaluation_mode
from toolkit.solver import OptimizerSpec
from toolkit.tasks import TASK_REGISTRY, SupervisedTask
from toolkit.utils import CAVEAT, PredictionRequest, UserError, events

from .data.encoding import Encoding
from .data.inputs import texts_to_predict
from .data.labelled import LabelledTexts, framed, padded
from .data.sources import Source
from .evaluators import Mistakes
from .task import TextTask, differ

logger = logging.getLogger(__name__)

_BATCHES_SORTED_TOGETHER = 16


@TASK_REGISTRY.register(name="text_classification")
class TextClassificationTask(TextTask, SupervisedTask):
    """Trains `MODEL` with `LOSS` to predict one label for each text.

    The model is called with `input_ids` and `attention_mask`, both (N, L), and returns logits
    (N, K), for N texts of L tokens and K classes. A batch also has `labels` (N,) and `lengths`, a
    list of each text's number of tokens.

    Args:
        cfg: The run's config.
        info: Facts about the training data, including the tokenizer, as `describe` returns them.
        head_rate: A factor on the learning rate of an `hf/` model's head. The head starts from
            random weights, so it usually needs a higher rate than the pretrained layers.

    Raises:
        UserError: If `MODEL.NAME` is `resnet` or `gpt`, or if `info` does not come from a text
            task.
        ValueError: If `head_rate` is not positive.
    """

    sample_noun = "texts"

    def __init__(self, cfg: CfgNode, info: Mapping[str, Any], head_rate: float = 1.0) -> None:
        if cfg.MODEL.NAME.lower() in ("resnet", "gpt"):
            raise UserError(
                f"MODEL.NAME {cfg.MODEL.NAME} cannot classify texts. Set it to hf/<hub name or "
                "folder>, such as hf/sentence-transformers/all-MiniLM-L6-v2."
            )
        super().__init__(cfg, info)
        if head_rate <= 0:
            raise ValueError(f"head_rate must be positive, not {head_rate}")
        self.head_rate, self._texts_at_once = head_rate, 32
        self._check_padding()

    def _check_padding(self) -> None:
        text = framed(np.arange(2) + self.info["vocab_size"] // 2, self.encoding)[0]
        longer = np.resize(text, min(2 * len(text), self.encoding.max_length))
        with evaluation_mode(self.model):
            alone, beside = (
                self._classify(padded(rows, self.encoding.tokenizer.pad))[0]
                for rows in ([text], [text, longer])
            )
        if differ(alone, beside):
            logger.warning(
                "The model's output for a text changes with the padding after it, so results "
                "depend on the batches. Use a model that heeds `attention_mask`.",
                extra=CAVEAT,
            )

    # Data

    @classmethod
    def tokenized(
        cls,
        cfg: CfgNode,
        sources: Sequence[Source],
        encoding: Encoding,
        info: Mapping[str, Any] | None,
    ) -> LabelledTexts:
        """Return the sources' labelled texts, numbered by the classes in `info` if it is given."""
        return LabelledTexts(cfg, sources, encoding, None if info is None else info["classes"])

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: Any) -> dict[str, Any]:
        """Return facts about the training data, including `classes` and `class_counts`.

        Raises:
            UserError: If the data has only one label.
        """
        if len(dataset.classes) < 2:
            raise UserError(
                f"DATASETS.TRAIN has only the label {dataset.classes[0]!r}. Add others, or check "
                "TEXT.LABEL_COLUMN."
            )
        counts = np.bincount(dataset.labels, minlength=len(dataset.classes)).tolist()
        return super().describe(cfg, dataset) | {"class_counts": counts}

    def build_eval_loader(self, dataset: Any, plan: BatchPlan) -> Iterable[Any]:
        """Return batches 16 times the usual size, which `inference` sorts by length and splits.

        Sorting the whole dataset would also save padding, but reports need its original order.
        """
        self._texts_at_once = plan.test_batch_size
        size = plan.test_batch_size * _BATCHES_SORTED_TOGETHER
        return super().build_eval_loader(dataset, dataclasses.replace(plan, test_batch_size=size))

    # Training and evaluation

    def optimizer_specs(self) -> dict[str, OptimizerSpec]:
        """Return the model's optimizer, with the head's learning rate multiplied by `head_rate`."""
        specs, model = super().optimizer_specs(), self.model
        if self.head_rate == 1 or not hasattr(model, "base_model_prefix"):
            return specs
        prefix = f".{model.base_model_prefix}."
        named = specs["model"].module.named_parameters()
        head = {name: self.head_rate for name, _ in named if prefix not in f".{name}"}
        return specs | {"model": dataclasses.replace(specs["model"], lr_multipliers=head)}

    def inference(self, batch: Mapping[str, Any]) -> Tensor:
        """Return the logits (N, K), in the batch's order.

        In eval mode, texts of similar length go through the model together to reduce padding.
        """
        if self.training:
            logits = self._classify(batch)
            events.log("train_accuracy", (logits.argmax(1) == batch["labels"]).float().mean())
            return logits
        lengths = torch.tensor(batch["lengths"])
        order, parts = lengths.argsort(stable=True), []
        for rows in order.split(self._texts_at_once):
            longest, rows = int(lengths[rows[-1]]), rows.to(self.device)
            inputs = {name: batch[name][rows, :longest] for name in ("input_ids", "attention_mask")}
            parts.append(self._classify(inputs))
        return torch.cat(parts)[order.argsort().to(self.device)]

    def _classify(self, batch: Mapping[str, Any]) -> Tensor:
        inputs, mask = (batch[name].to(self.device) for name in ("input_ids", "attention_mask"))
        return self.logits(inputs, attention_mask=mask)

    def default_evaluators(self) -> list[Any]:
        """Return the `classification` evaluator."""
        return ["classification"]

    def build_evaluators(self, name: str, dataset: Any, output_dir: Path | None) -> list[Any]:
        """Build the evaluators. The final evaluation adds one that writes `mistakes.csv`."""
        evaluators = super().build_evaluators(name, dataset, output_dir)
        if output_dir is None:
            return evaluators
        path = output_dir / name / "mistakes.csv"
        return [*evaluators, Mistakes(self.encoding.tokenizer, self.info["classes"], path)]

    # Prediction

    @torch.no_grad()
    def classify(self, texts: Sequence[str]) -> Tensor:
        """Predict class probabilities for texts. The task must be in eval mode.

        Args:
            texts: N texts. Long ones are truncated as in training.

        Returns:
            Probabilities (N, K) on the CPU, with columns in the order of `info["classes"]`.
        """
        return self._probabilities(texts)[0]

    def _probabilities(self, texts: Sequence[str]) -> tuple[Tensor, int]:
        """Return the probabilities, and the number of texts that were truncated."""
        tokenizer = self.encoding.tokenizer
        rows, cut = zip(*(framed(t, self.encoding) for t in tokenizer.encode(texts)), strict=True)
        batch = padded(rows, tokenizer.pad)
        batch |= {name: batch[name].to(self.device) for name in ("input_ids", "attention_mask")}
        return self.inference(batch).float().softmax(1).cpu(), sum(cut)

    def write_predictions(self, request: PredictionRequest) -> None:
        """Write each text's likeliest labels (three by default), for `toolkit predict`."""
        request.refuse_all_but("top")
        texts, classes = texts_to_predict(self.cfg, request.inputs, "COLUMN"), self.info["classes"]
        top = min(request.top or 3, len(classes))
        self._texts_at_once, truncated = request.batch_size, 0
        request.batch_size *= _BATCHES_SORTED_TOGETHER

        def rows() -> Iterator[list[Any]]:
            nonlocal truncated
            for batch in request.batches(texts, str):
                probabilities, cut = self._probabilities([text for text, _ in batch])
                truncated += cut
                for (text, _), shares, indices in zip(batch, *probabilities.topk(top), strict=True):
                    ranked = zip(indices.tolist(), shares.tolist(), strict=True)
                    yield [text, *(cell for i, share in ranked for cell in (classes[i], share))]

        def describe(row: Sequence[Any]) -> str:
            ranked = zip(row[1::2], row[2::2], strict=True)
            shown = row[0] if len(row[0]) <= 60 else row[0][:59] + "…"
            return f"{shown}  " + ", ".join(f"{name} {share:.1%}" for name, share in ranked)

        ranks = ["", *(f"_{rank}" for rank in range(2, top + 1))]
        columns = ["text", *(name + rank for rank in ranks for name in ("label", "probability"))]
        request.write_rows(columns, rows(), describe)
        if truncated:
            length = self.encoding.max_length
            logger.warning(
                "%d of %d texts were truncated to %d tokens.", truncated, len(texts), length
            )
