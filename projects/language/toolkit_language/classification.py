"""Text classification: one label for each text."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from toolkit.config import CfgNode, Positive
from toolkit.data import BatchPlan, DatasetLike
from toolkit.evaluation import Evaluator, EvaluatorSpecs
from toolkit.modeling import evaluation_mode
from toolkit.solver import OptimizerSpec
from toolkit.tasks import TASK_REGISTRY, SupervisedTask, write_top_classes
from toolkit.utils import Info, PredictionRequest, UserError, events, logger

from .data.columns import Input
from .data.corpus import Batch
from .data.labelled import LabelledTexts
from .evaluators import Mistakes
from .task import TextTask, differ, shown

_BATCHES_SORTED_TOGETHER = 16


@TASK_REGISTRY.register("text_classification")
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
    """

    sample_noun = "texts"
    tokenized = LabelledTexts
    input_names: tuple[str, ...] = ("input_ids", "attention_mask")

    def __init__(self, cfg: CfgNode, info: Info, head_rate: Positive = 1.0) -> None:
        if cfg.MODEL.NAME.lower() in ("resnet", "gpt"):
            raise UserError(
                f"MODEL.NAME {cfg.MODEL.NAME} cannot classify texts. Set it to hf/<hub name or "
                "folder>, such as hf/sentence-transformers/all-MiniLM-L6-v2."
            )
        super().__init__(cfg, info)
        self.head_rate = head_rate
        self._texts_at_once = 32
        types = getattr(getattr(self.model, "config", None), "type_vocab_size", 0)
        if info.get("pairs") and types > 1:
            self.input_names += ("token_type_ids",)
        text = self.tokenizer.decode([self.tokenizer.size // 2] * 2)
        texts: list[Input] = [
            (each, each) if info.get("pairs") else each for each in (text, 4 * text)
        ]
        with evaluation_mode(self.model):
            alone = self.batch_logits(self.batch_of(texts[:1]))
            beside = self.batch_logits(self.batch_of(texts))
        if differ(alone[0], beside[0]):
            raise UserError(
                f"MODEL.NAME {cfg.MODEL.NAME} gives a text another output if padding follows "
                "it, so results would depend on the batches. Let the model heed `attention_mask`."
            )

    # Data

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: LabelledTexts) -> Info:  # type: ignore[override]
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

    def build_eval_loader(self, dataset: LabelledTexts, plan: BatchPlan) -> Iterable[Batch]:  # type: ignore[override]
        """Return batches 16 times the usual size, which `inference` sorts by length and splits.

        Sorting the whole dataset would also save padding, but reports need its original order.
        """
        self._texts_at_once = plan.test_batch_size
        size = plan.test_batch_size * _BATCHES_SORTED_TOGETHER
        return super().build_eval_loader(dataset, replace(plan, test_batch_size=size))

    # Training and evaluation

    def optimizer_specs(self) -> dict[str, OptimizerSpec]:
        """Return the model's optimizer, with the head's learning rate multiplied by `head_rate`."""
        specs = super().optimizer_specs()
        model = self.model
        if self.head_rate == 1 or not hasattr(model, "base_model_prefix"):
            return specs
        prefix = f".{model.base_model_prefix}."
        named = specs["model"].module.named_parameters()
        head = {name: self.head_rate for name, _ in named if prefix not in f".{name}"}
        return specs | {"model": replace(specs["model"], lr_multipliers=head)}

    def inference(self, batch: Batch) -> Tensor:
        """Return the logits (N, K), in the batch's order.

        In eval mode, texts of similar length go through the model together to reduce padding.
        """
        if self.training:
            logits = self.batch_logits(batch)
            events.log("train_accuracy", (logits.argmax(1) == batch["labels"]).float().mean())
            return logits
        lengths, order = torch.tensor(batch["lengths"]).sort(stable=True)
        parts = []
        order = order.to(batch["input_ids"].device)
        size = self._texts_at_once
        for rows, own in zip(order.split(size), lengths.split(size), strict=True):
            part = {name: batch[name][rows, : own[-1]] for name in self.input_names}
            parts.append(self.batch_logits(part))
        return torch.cat(parts)[order.argsort()]

    def default_evaluators(self) -> EvaluatorSpecs:
        """Return the `classification` evaluator."""
        return ["classification"]

    def build_evaluators(
        self, name: str, dataset: DatasetLike, output_dir: Path | None
    ) -> list[Evaluator]:
        """Build the evaluators. The final evaluation adds one that writes `mistakes.csv`."""
        evaluators = super().build_evaluators(name, dataset, output_dir)
        if output_dir:
            evaluators.append(Mistakes(self.tokenizer, self.info["classes"], output_dir / name))
        return evaluators

    # Prediction

    def classify(self, texts: Sequence[Input]) -> Tensor:
        """Predict class probabilities for texts. The task must be in eval mode.

        Args:
            texts: N texts, or N tuples of two for a model of pairs. Long ones are truncated as in
                training.

        Returns:
            Probabilities (N, K) on the CPU, with columns in the order of `info["classes"]`.
        """
        return self._probabilities(self.batch_of(texts))

    @torch.no_grad()
    def _probabilities(self, batch: Batch) -> Tensor:
        return self.inference(batch).float().softmax(1).cpu()

    def write_predictions(self, request: PredictionRequest) -> None:
        """Write each text's likeliest labels (three by default), for `toolkit predict`."""
        request.refuse_all_but("top")
        inputs = self.inputs_of(request, self.texts_in)
        truncated = []
        self._texts_at_once = request.batch_size
        request.batch_size *= _BATCHES_SORTED_TOGETHER

        def rows() -> Iterator[tuple[list[str], Tensor]]:
            for loaded in request.batches(inputs, lambda text: [shown(text)]):
                texts, cells = zip(*loaded, strict=True)
                batch = self.batch_of(texts)
                truncated.append(batch["truncated"])
                yield from zip(cells, self._probabilities(batch), strict=True)

        write_top_classes(request, ["text"], rows(), self.info["classes"])
        if any(truncated):
            logger.warning(
                f"{sum(truncated)} of {len(inputs)} texts were truncated to "
                f"{self.encoding.max_length} tokens."
            )
