"""Copying a stream for one reader, with the adjustments for WebDataset and Hugging Face streams."""

import copy
import random
import sys
from typing import Any

from toolkit.utils import seeding

_FILES_THAT_EVEN_OUT = 8


def divides_evenly(files: int, ranks: int) -> bool:
    """Whether whole files can be divided over the ranks equally, or equally to within an eighth."""
    return files % ranks == 0 or files >= _FILES_THAT_EVEN_OUT * ranks


class StreamCopy:
    """A copy of a stream that can be read without advancing the original or any other copy.

    Args:
        ranks: the number of processes that share the stream.

    Attributes:
        splits_by_rank: whether the stream splits itself over the ranks, as it declares or as its
            library's objects show. None if that is unknown.
        shards_not_split_by_user: the lists of files that this class splits over the ranks. Every
            rank must have the same lists.
    """

    def __init__(self, source: Any, ranks: int, seed: int) -> None:
        copied: dict[int, Any] = {}
        try:
            self.dataset = copy.deepcopy(source, copied)
        except TypeError:  # The stream holds a lock, a connection or an open file.
            self.dataset, copied = copy.copy(source), {}
        # deepcopy's memo lists every object in the copy, so a stream inside a wrapper is found too.
        parts = list(copied.values())
        self.splits_by_rank: bool | None = getattr(source, "splits_by_rank", None)
        self._web = _WebDatasets(parts, seed) if "webdataset" in sys.modules else None
        self.shards_not_split_by_user = self._web.unsplit_shards() if self._web else []
        is_split = self._web is not None and self._web.split_over(ranks)
        self._hugging_face_streams: list[Any] = []
        self._has_begun = False
        hugging_face = sys.modules.get("datasets.iterable_dataset")
        # A stream that `split_dataset_by_node` has split holds a DistributedConfig.
        if hugging_face is not None:
            configs = (part for part in parts if isinstance(part, hugging_face.DistributedConfig))
            is_split = is_split or any(config.world_size > 1 for config in configs)
            self._hugging_face_streams = [
                part for part in parts if isinstance(part, hugging_face.IterableDataset)
            ]
        if is_split and self.splits_by_rank is None:
            self.splits_by_rank = True

    def shard(self, count: int, index: int) -> None:
        part = self.dataset.shard(num_shards=count, index=index)
        self.dataset = self.dataset if part is None else part

    def begin(self, epoch: int) -> Any:
        """Start pass number `epoch` over the stream, and return its iterator."""
        if self._web is not None:
            self._web.seed(epoch)
        # Clear a loaded state, or Hugging Face would start every later pass from it too.
        if self._has_begun:
            for stream in self._hugging_face_streams:
                stream.load_state_dict(None)
        self._has_begun = True
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        return iter(self.dataset)


class _WebDatasets:
    """Seeds and splits the WebDataset pipelines in a copy of a stream.

    Left unchanged, WebDataset seeds its shuffles from the clock, and raises an error if a reader
    gets no shard.
    """

    def __init__(self, parts: list[Any], seed: int) -> None:
        self.library: Any = sys.modules["webdataset"]
        library, self.run_seed = self.library, seed
        self.pipelines = [part for part in parts if isinstance(part, library.DataPipeline)]
        stages = [stage for pipeline in self.pipelines for stage in pipeline.pipeline]
        # A WebDataset draws a random seed when it is built, which may be before `fit` sets the
        # run's seed. Stages with such a seed are treated as unseeded.
        drawn = [None, *(getattr(pipeline, "seed", None) for pipeline in self.pipelines)]
        self.shuffles = [
            stage
            for stage in stages
            if getattr(stage, "f", None) is library.shuffle().f
            and len(stage.args) < 3
            and stage.kw.get("rng") is None
            and stage.kw.get("seed") in drawn
        ]
        self.counting = [
            (stage, 0 if stage.seed in drawn else stage.seed)
            for stage in stages
            if isinstance(stage, library.detshuffle | library.ResampledShards)
        ]

    def seed(self, epoch: int) -> None:
        for number, stage in enumerate(self.shuffles):
            generator = random.Random(seeding.derive_seed(self.run_seed, "shuffle", epoch, number))
            stage.kw = stage.kw | {"seed": None, "rng": generator}
        for number, (stage, own_seed) in enumerate(self.counting):
            stage.seed = seeding.derive_seed(self.run_seed, own_seed, epoch, number)
            stage.epoch, stage.deterministic = -1, True

    def unsplit_shards(self) -> list[Any]:
        """The shard lists of the pipelines that would refuse to run on several processes."""
        unsplit = [p for p in self.pipelines if self.library.single_node_only in p.pipeline]
        return [getattr(pipeline.pipeline[0], "urls", None) for pipeline in unsplit]

    def split_over(self, ranks: int) -> bool:
        """Split the pipelines by shard if that is even enough. Returns whether any is now split."""
        library = self.library
        by_node, unsplit = library.split_by_node, library.single_node_only
        found = []
        for pipeline in self.pipelines:
            source, stages = pipeline.pipeline[0], pipeline.pipeline
            is_resampled = isinstance(source, library.ResampledShards)
            # `with_epoch` sets the number of samples for one reader, so the user's choice is kept.
            if pipeline.nsamples > 0:
                wanted = by_node in stages
            elif isinstance(source, library.SimpleShardList) and len(self.pipelines) == 1:
                wanted = divides_evenly(len(source.urls), ranks)
            else:
                wanted = True
            splitter = [by_node] if wanted and ranks > 1 else []
            replacements = {id(by_node): splitter, id(unsplit): splitter}
            replacements[id(library.compat.check_empty)] = []
            pipeline.pipeline = [new for old in stages for new in replacements.get(id(old), [old])]
            found.append(is_resampled or by_node in pipeline.pipeline)
        return any(found)
