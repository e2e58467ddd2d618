"""The base class of the text tasks, which reads datasets and keeps the run's tokenizer."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from toolkit.config import CfgNode
from toolkit.data import DATASET_REGISTRY, BatchPlan, TrainLoader
from toolkit.modeling import MODEL_REGISTRY
from toolkit.tasks import Task
from toolkit.utils import Registry, UserError

from .data.encoding import Encoding
from .data.sources import Source, sources_of
from .models import pretrained, repository  # noqa: F401  (registers the models)


class TextTask(Task):
    """A task whose datasets are text. A subclass implements `tokenized`.

    Attributes:
        encoding: The tokenizer that the run began with, and the maximum length of an input.
    """

    def __init__(self, cfg: CfgNode, info: Mapping[str, Any]) -> None:
        if "tokenizer" not in info:
            raise UserError(f"The weights are not those of a {cfg.TASK.NAME} run. Check TASK.")
        self.encoding = Encoding.from_info(cfg, info)
        super().__init__(cfg, info)

    def build(self, registry: Registry, spec: Any, key: str = "", /, **offered: Any) -> Any:
        """Build a component, offering it `tokenizer` and `class_counts` besides the usual facts.

        A model is also offered `vocab_size`, `context` and `info`.
        """
        offered = {"tokenizer": self.encoding.tokenizer, **offered}
        if "class_counts" in self.info:
            offered["class_counts"] = self.info["class_counts"]
        if registry is MODEL_REGISTRY:
            sizes = {"vocab_size": self.info["vocab_size"], "context": self.info["max_length"]}
            offered |= sizes | {"info": self.info}
        return super().build(registry, spec, key, **offered)

    @property
    def device(self) -> torch.device:
        """The device that the model is on."""
        return next(self.model.parameters()).device

    def logits(self, input_ids: Tensor, model: Any = None, **inputs: Tensor) -> Tensor:
        """Call `model`, by default the task's, on `input_ids` (N, L), and return its logits."""
        model = self.model if model is None else model
        # By default, a model that can generate caches its keys and values, which is not needed
        # here.
        generates = hasattr(model, "can_generate") and model.can_generate()
        options = {"use_cache": False} if generates else {}
        outputs = model(input_ids, **inputs, **options)
        logits: Tensor = getattr(outputs, "logits", outputs)
        return logits

    # Data

    @classmethod
    def tokenized(
        cls,
        cfg: CfgNode,
        sources: Sequence[Source],
        encoding: Encoding,
        info: Mapping[str, Any] | None,
    ) -> Any:
        """Return a dataset of the tokenized `sources`, which has the attribute `encoding`.

        `info` is None for the training data, and the task's `info` for evaluation data.
        """
        raise NotImplementedError

    @classmethod
    def build_dataset(cls, cfg: CfgNode, spec: CfgNode, key: str) -> list[Source]:
        """Return the sources of one `DATASETS.*` entry: a file, a folder or a registered name."""
        if spec.NAME in DATASET_REGISTRY or not os.path.isabs(spec.NAME):
            return sources_of(super().build_dataset(cfg, spec, key), spec.NAME)
        if spec.ARGS:
            raise UserError(f"{key}: a file takes no ARGS. Name its columns in the TEXT keys.")
        return sources_of(spec.NAME, spec.NAME)

    @classmethod
    def build_train_dataset(cls, cfg: CfgNode) -> Any:
        """Choose the tokenizer and tokenize all of `DATASETS.TRAIN`. Return None if it is empty."""
        entries = (cls.build_dataset(cfg, spec, "DATASETS.TRAIN") for spec in cfg.DATASETS.TRAIN)
        if not (sources := [source for entry in entries for source in entry]):
            return None
        return cls.tokenized(cfg, sources, Encoding.choose(cfg, sources), None)

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: Any) -> dict[str, Any]:
        """Return the facts that checkpoints keep, with the tokenizer and any `hf/` architecture."""
        tokenizer = dataset.encoding.tokenizer
        info = super().describe(cfg, dataset) | dataset.encoding.to_info()
        info |= {"vocab_size": tokenizer.size, "pad_token": tokenizer.pad}
        location = repository.location(cfg.MODEL.NAME)
        if location:
            info |= {"model_location": location, "model_config": repository.load_config(location)}
        return info

    def build_eval_dataset(self, spec: CfgNode, key: str) -> Any:
        """Tokenize one entry of `DATASETS.VAL` or `TEST` with the run's tokenizer."""
        sources = self.build_dataset(self.cfg, spec, key)
        return self.tokenized(self.cfg, sources, self.encoding, self.info)

    def build_eval_datasets(self, split: str) -> dict[str, Any]:
        """Return a split's datasets by file name, keeping a suffix only to tell two files apart."""
        named = super().build_eval_datasets(split)
        stems = [Path(name).stem for name in named]
        names = (
            stem if stems.count(stem) == 1 else name
            for stem, name in zip(stems, named, strict=True)
        )
        return dict(zip(names, named.values(), strict=True))

    def build_train_loader(self, dataset: Any, plan: BatchPlan) -> TrainLoader:
        """Return the training loader.

        Raises:
            UserError: If the tokenizer has changed since the run began.
        """
        if dataset.encoding.tokenizer.digest != self.encoding.tokenizer.digest:
            raise UserError(
                "The tokenizer is no longer the one that the run began with. Restore its files, "
                "or for `characters` the training text, or choose another OUTPUT_DIR."
            )
        return super().build_train_loader(dataset, plan)


def differ(first: Tensor, second: Tensor) -> bool:
    """Whether two sets of logits are further apart than rounding would explain."""
    share = max(1e-4, 8 * torch.finfo(first.dtype).eps)
    return bool((first - second).abs().max() > share * first.abs().max().clamp_min(0.1))
