"""The base class of the text tasks, which reads datasets and keeps the run's tokenizer."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from toolkit.config import CfgNode
from toolkit.data import DATASET_REGISTRY, BatchPlan, DatasetLike, Datasets, TrainLoader
from toolkit.tasks import Task
from toolkit.utils import Info, PredictionRequest, Registry, UserError
from toolkit.utils.tables import Table

from .data.columns import Input, read_inputs, text_columns
from .data.corpus import Batch
from .data.encoding import Encoding, choose
from .data.labelled import batch_of, sample_of
from .data.sources import SUFFIXES, Source, sources_of
from .models import pretrained  # noqa: F401  (registers the models)
from .models.gpt import TiedHead

T = TypeVar("T")
Tokenize = Callable[[list[Source], Encoding, Info], Any]


class TextTask(Task):
    """A task whose datasets are text. A subclass sets `tokenized`.

    Attributes:
        tokenized: Makes a dataset of some sources, which has the attribute `encoding`. It gets the
            task's `info`, which is empty for the training data.
        encoding: The tokenizer that the run began with, and the maximum length of an input.
        tokenizer: That tokenizer.
        input_names: The entries of a batch that the model is called with.
    """

    tokenized: Tokenize
    input_names: tuple[str, ...] = ("input_ids",)

    def __init__(self, cfg: CfgNode, info: Info) -> None:
        if "tokenizer" not in info:
            raise UserError(f"The weights are not those of a {cfg.TASK.NAME} run. Check TASK.")
        self.encoding = Encoding(cfg, info)
        self.tokenizer = self.encoding.tokenizer
        super().__init__(cfg, info)

    def build(self, registry: Registry, spec: object, key: str = "", /, **offered: object) -> Any:
        """Build a component, and offer it more than the usual facts.

        They are `tokenizer`, `vocab_size`, `context` and `info`.
        """
        facts = {
            "tokenizer": self.tokenizer,
            "vocab_size": self.tokenizer.size,
            "context": self.info["max_length"],
            "info": self.info,
        }
        return super().build(registry, spec, key, **facts | offered)

    @property
    def device(self) -> torch.device:
        """The device that the model is on."""
        return next(self.model.parameters()).device

    def logits(self, input_ids: Tensor, model: Any = None, **inputs: object) -> Tensor:
        """Call `model`, by default the task's, on `input_ids` (N, L), and return its logits."""
        model = self.model if model is None else model
        if hasattr(model, "can_generate") and model.can_generate():
            inputs["use_cache"] = False  # Only generation needs the keys and values again.
        outputs = model(input_ids, **inputs)
        return getattr(outputs, "logits", outputs)

    # Data

    @classmethod
    def build_dataset(cls, cfg: CfgNode, spec: CfgNode, key: str) -> list[Source]:
        """Return the sources of one `DATASETS.*` entry: a file, a folder or a registered name."""
        given = spec.NAME
        if given in DATASET_REGISTRY or not os.path.isabs(given):
            given = super().build_dataset(cfg, spec, key)
        elif spec.ARGS:
            raise UserError(f"{key}: a file takes no ARGS. Name its columns in the TEXT keys.")
        return sources_of(given, spec.NAME)

    @classmethod
    def build_train_dataset(cls, cfg: CfgNode) -> DatasetLike | None:
        """Choose the tokenizer and tokenize all of `DATASETS.TRAIN`. Return None if it is empty."""
        sources = []
        for spec in cfg.DATASETS.TRAIN:
            sources += cls.build_dataset(cfg, spec, "DATASETS.TRAIN")
        return cls.tokenized(sources, choose(cfg, sources), {}) if sources else None

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: Any) -> Info:
        """Return the facts that checkpoints keep, with the tokenizer and any `hf/` architecture."""
        return super().describe(cfg, dataset) | dataset.encoding.info

    def build_eval_dataset(self, spec: CfgNode, key: str) -> DatasetLike:
        """Tokenize one entry of `DATASETS.VAL` or `TEST` with the run's tokenizer."""
        return self.tokenized(self.build_dataset(self.cfg, spec, key), self.encoding, self.info)

    def build_eval_datasets(self, split: str) -> Datasets:
        """Return a split's datasets by file name, keeping a suffix only to tell two files apart."""
        named = super().build_eval_datasets(split)
        stems = [Path(name).stem for name in named]
        return {
            stem if stems.count(stem) == 1 else name: named[name]
            for stem, name in zip(stems, named, strict=True)
        }

    def build_train_loader(self, dataset: Any, plan: BatchPlan) -> TrainLoader:
        """Return the training loader.

        Raises:
            UserError: If the tokenizer has changed since the run began.
        """
        if dataset.encoding.tokenizer.digest != self.tokenizer.digest:
            raise UserError(
                "The tokenizer is no longer the one that the run began with. Restore its files, "
                "or for `characters` the training text, or choose another OUTPUT_DIR."
            )
        return super().build_train_loader(dataset, plan)

    # Prediction

    def inputs_of(
        self, request: PredictionRequest, read: Callable[[Table], Iterable[T]]
    ) -> list[T | str]:
        """Return the inputs of `toolkit predict`, which takes tables, text files, folders or texts.

        A text file that is named directly gives one text for each line. A text file inside a folder
        is one text as a whole. `read` gives the inputs in a table.
        """
        inputs: list[T | str] = []
        for given in request.inputs:
            path = os.path.expanduser(given)
            # A mistyped file name must not get a prediction as if it were a text.
            may_be_path = " " not in given or os.path.isdir(os.path.dirname(path))
            if not os.path.exists(path) and not (may_be_path and path.lower().endswith(SUFFIXES)):
                inputs.append(given.encode(errors="replace").decode())
                continue
            for source in sources_of(path, given):
                if source.table:
                    inputs += read(source.table)
                else:
                    text = "".join(source.blocks())
                    lines = filter(str.strip, text.split("\n"))
                    inputs += [text] if os.path.isdir(path) else lines
        if not inputs:
            raise UserError(f"There are no texts in {', '.join(request.inputs)}.")
        return inputs

    def texts_in(self, table: Table) -> Iterator[Input]:
        """Yield a table's texts. New data need not name its columns as the training data did."""
        named = self.cfg.TEXT.COLUMN
        columns = text_columns(self.cfg, table, named if all(map(table.find, named)) else ())
        return (text for _, text in read_inputs(table, columns, self.info.get("pairs", False)))

    def batch_of(self, texts: Sequence[Input]) -> Batch:
        """Return the texts as a padded batch, with `truncated`, the number that were cut off."""
        has_pairs = self.info.get("pairs", False)
        if any(isinstance(text, str) == has_pairs for text in texts):
            wanted = "pairs of texts: give a table with both" if has_pairs else "single texts"
            raise UserError(f"This model takes {wanted}.")
        rows, are_cut = zip(*self.encoding.frame(texts), strict=True)
        batch = batch_of(list(map(sample_of, rows)), self.tokenizer.pad)
        return dict(batch, truncated=sum(are_cut))

    def batch_logits(self, batch: Batch) -> Tensor:
        """Return the model's logits for a padded batch, which may be on any device."""
        return self.logits(**{name: batch[name].to(self.device) for name in self.input_names})

    def embed_inputs(self, request: PredictionRequest) -> Iterator[tuple[str, Tensor]]:
        """Yield each text with the input of the model's head, averaged over the text's tokens."""
        *_, head = (each for each in self.model.modules() if isinstance(each, nn.Linear | TiedHead))
        features = []

        def keep(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            features.append(inputs[0].float().cpu())
            # A logit for each token of the vocabulary would take much time and memory.
            return inputs[0] if "classes" in self.info else inputs[0][:, :0]

        for loaded in request.batches(self.inputs_of(request, self.texts_in), shown):
            texts, names = zip(*loaded, strict=True)
            batch = self.batch_of(texts)
            with head.register_forward_pre_hook(keep):
                self.batch_logits(batch)
            for name, length, own in zip(names, batch["lengths"], features.pop(), strict=True):
                yield name, torch.atleast_2d(own)[:length].mean(0)


def shown(text: Input) -> str:
    return text if isinstance(text, str) else " | ".join(text)


def differ(first: Tensor, second: Tensor) -> bool:
    """Whether two sets of logits are further apart than rounding would explain."""
    share = max(1e-4, 8 * torch.finfo(first.dtype).eps)
    return bool((first - second).abs().max() > share * first.abs().max().clamp_min(0.1))
