"""What the text tasks share: reading datasets, and a tokenizer that travels with the weights."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from toolkit.config import CfgNode
from toolkit.data import DATASET_REGISTRY, BatchPlan, TrainLoader
from toolkit.modeling import MODEL_REGISTRY
from toolkit.tasks import Task
from toolkit.utils import Registry, UserError

from .data.encoding import Encoding
from .data.sources import Source, sources_of
from .models import hub, pretrained  # noqa: F401  (registers the models)


class TextTask(Task):
    """A task whose datasets are files of text. A subclass says how they are `tokenized`.

    Attributes:
        encoding: the tokenizer that the run began with, and the longest input.
    """

    def __init__(self, cfg: CfgNode, info: Mapping[str, Any]) -> None:
        if "tokenizer" not in info:
            raise UserError(f"The weights are not those of a {cfg.TASK.NAME} run. Check TASK.")
        self.encoding = Encoding.from_info(cfg, info)
        super().__init__(cfg, info)

    def build(self, registry: Registry, spec: Any, key: str = "", /, **offered: Any) -> Any:
        """Also offers `tokenizer` and `class_counts`, and to models `vocab_size` and `context`."""
        offered = {"tokenizer": self.encoding.tokenizer, **offered}
        if "class_counts" in self.info:
            offered["class_counts"] = self.info["class_counts"]
        if registry is MODEL_REGISTRY:
            sizes = {"vocab_size": self.info["vocab_size"], "context": self.info["max_length"]}
            offered |= sizes | {"info": self.info}
        return super().build(registry, spec, key, **offered)

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def logits(self, input_ids: Tensor, **inputs: Tensor) -> Tensor:
        """The model's logits, whether it is one of transformers or returns them bare."""
        # A model that can generate would keep its keys and values for the next token.
        generates = hasattr(self.model, "can_generate") and cast(Any, self.model).can_generate()
        options = {"use_cache": False} if generates else {}
        outputs = self.model(input_ids, **inputs, **options)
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
        """A dataset that keeps `encoding`. `info` is None for the training data."""
        raise NotImplementedError

    @classmethod
    def build_dataset(cls, cfg: CfgNode, spec: CfgNode, key: str) -> list[Source]:
        """The text of one entry of `DATASETS.*`: a file, a folder, or a registered dataset."""
        if spec.NAME in DATASET_REGISTRY or not os.path.isabs(spec.NAME):
            return sources_of(super().build_dataset(cfg, spec, key), spec.NAME)
        if spec.ARGS:
            raise UserError(f"{key}: a file takes no ARGS. Name its columns in the TEXT keys.")
        return sources_of(spec.NAME, spec.NAME)

    @classmethod
    def build_train_dataset(cls, cfg: CfgNode) -> Any:
        entries = (cls.build_dataset(cfg, spec, "DATASETS.TRAIN") for spec in cfg.DATASETS.TRAIN)
        if not (sources := [source for entry in entries for source in entry]):
            return None
        return cls.tokenized(cfg, sources, Encoding.choose(cfg, sources), None)

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: Any) -> dict[str, Any]:
        tokenizer = dataset.encoding.tokenizer
        info = super().describe(cfg, dataset) | dataset.encoding.to_info()
        info |= {"vocab_size": tokenizer.size, "pad_token": tokenizer.pad}
        if location := hub.location(cfg.MODEL.NAME):
            info |= {"model_location": location, "model_config": hub.load_config(location)}
        return info

    def build_eval_dataset(self, spec: CfgNode, key: str) -> Any:
        sources = self.build_dataset(self.cfg, spec, key)
        return self.tokenized(self.cfg, sources, self.encoding, self.info)

    def build_eval_datasets(self, split: str) -> dict[str, Any]:
        """Results call a file by its name, without the suffix unless that tells two apart."""
        named = super().build_eval_datasets(split)
        stems = [Path(name).stem for name in named]
        names = (
            stem if stems.count(stem) == 1 else name
            for stem, name in zip(stems, named, strict=True)
        )
        return dict(zip(names, named.values(), strict=True))

    def build_train_loader(self, dataset: Any, plan: BatchPlan) -> TrainLoader:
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
