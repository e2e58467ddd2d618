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
from toolkit.tasks import TASK_REGISTRY, SupervisedTask, write_top_classes
from toolkit.utils import PredictionRequest, UserError, events
from toolkit.utils.tables import Table

from .data.columns import text_columns
from .data.encoding import Encoding
from .data.inputs import inputs_to_predict
from .data.labelled import LabelledTexts, padded, read_inputs
from .data.sources import Source
from .data.tokenizer import Input
from .evaluators import Mistakes
from .task import TextTask, differ

logger = logging.getLogger(__name__)

_BATCHES_SORTED_TOGETHER = 16
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


@TASK_REGISTRY.register(name="text_classification")
class TextClassificationTask(TextTask, SupervisedTask):
    """Trains `MODEL` with `LOSS` to predict one label for each text, or each pair of texts.

    The model is called with `input_ids` and `attention_mask`, both (N, L), and returns logits
    (N, K), for N texts of L tokens and K classes. A batch also has `labels` (N,) and `lengths`, a
    list of each text's number of tokens. For pairs, a model whose config has several token types
    also gets `token_type_ids` (N, L).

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
        types = getattr(getattr(self.model, "config", None), "type_vocab_size", 0)
        self.takes_token_types = info.get("pairs", False) and types > 1
        self._check_padding()

    def _check_padding(self) -> None:
        tokenizer = self.encoding.tokenizer
        text = np.array([*tokenizer.prefix, *np.arange(2) + tokenizer.size // 2, *tokenizer.suffix])
        longer = np.resize(text, min(2 * len(text), self.encoding.max_length))
        rows = [(tokens, np.zeros_like(tokens)) for tokens in (text, longer)]
        with evaluation_mode(self.model):
            alone = self._classify(padded(rows[:1], tokenizer.pad))
            beside = self._classify(padded(rows, tokenizer.pad))
        if differ(alone[0], beside[0]):
            raise UserError(
                f"MODEL.NAME {self.cfg.MODEL.NAME} gives a text another output if padding follows "
                "it, so results would depend on the batches. Let the model heed `attention_mask`."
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
        return LabelledTexts(cfg, sources, encoding, () if info is None else info["classes"])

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
        return super().describe(cfg, dataset) | {"class_counts": counts, "pairs": dataset.has_pairs}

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
            inputs = {name: batch[name][rows, :longest] for name in _INPUTS}
            parts.append(self._classify(inputs))
        return torch.cat(parts)[order.argsort().to(self.device)]

    def _classify(self, batch: Mapping[str, Any]) -> Tensor:
        names = _INPUTS if self.takes_token_types else _INPUTS[:2]
        return self.logits(**{name: batch[name].to(self.device) for name in names})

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
    def classify(self, texts: Sequence[Input]) -> Tensor:
        """Predict class probabilities for texts. The task must be in eval mode.

        Args:
            texts: N texts, or N tuples of two for a model of pairs. Long ones are truncated as in
                training.

        Returns:
            Probabilities (N, K) on the CPU, with columns in the order of `info["classes"]`.
        """
        return self._probabilities(texts)[0]

    def _probabilities(self, texts: Sequence[Input]) -> tuple[Tensor, int]:
        """Return the probabilities, and the number of texts that were truncated."""
        has_pairs = self.info.get("pairs", False)
        if any(isinstance(text, str) == has_pairs for text in texts):
            wanted = "pairs of texts: give a table with both" if has_pairs else "single texts"
            raise UserError(f"This model classifies {wanted}.")
        rows = self.encoding.frame(texts)
        batch = padded(rows, self.encoding.tokenizer.pad)
        batch |= {name: batch[name].to(self.device) for name in _INPUTS}
        return self.inference(batch).float().softmax(1).cpu(), sum(cut for _, _, cut in rows)

    def _inputs_in(self, table: Table) -> Iterator[Input]:
        # New data need not name its columns as the training data did.
        named = self.cfg.TEXT.COLUMN
        columns = text_columns(self.cfg, table, named if all(map(table.find, named)) else ())
        return (text for _, text in read_inputs(table, columns, self.info.get("pairs", False)))

    def write_predictions(self, request: PredictionRequest) -> None:
        """Write each text's likeliest labels (three by default), for `toolkit predict`."""
        request.refuse_all_but("top")
        texts, classes = inputs_to_predict(request.inputs, self._inputs_in), self.info["classes"]
        self._texts_at_once, truncated = request.batch_size, 0
        request.batch_size *= _BATCHES_SORTED_TOGETHER

        def rows() -> Iterator[tuple[list[str], Tensor]]:
            nonlocal truncated
            for batch in request.batches(texts, str):
                probabilities, cut = self._probabilities([text for text, _ in batch])
                truncated += cut
                for (text, _), shares in zip(batch, probabilities, strict=True):
                    yield [text if isinstance(text, str) else " | ".join(text)], shares

        write_top_classes(request, ["text"], rows(), classes)
        if truncated:
            length = self.encoding.max_length
            logger.warning(
                "%d of %d texts were truncated to %d tokens.", truncated, len(texts), length
            )
