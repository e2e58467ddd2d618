"""Copying a stream for one reader, with the adjustments for WebDataset and Hugging Face streams."""

import copy
import random
import sys
from collections.abc import Iterator
from typing import Any

from toolkit.utils import seeding

from ..index import index_of
from ..plan import BatchPlan

_FILES_THAT_EVEN_OUT = 8


def divides_evenly(files: int, ranks: int) -> bool:
    """Whether whole files can be divided over the ranks equally, or equally to within an eighth."""
    return files % ranks == 0 or files >= _FILES_THAT_EVEN_OUT * ranks


class StreamCopy:
    """A copy of a stream that can be read without advancing the original or any other copy.

    Left unchanged, WebDataset seeds its shuffles from the clock, and raises an error if a reader
    gets no shard. So its pipelines are seeded and split here.

    Attributes:
        splits_by_rank: whether the stream splits itself over the ranks, as it declares or as its
            library's objects show. None if that is unknown.
        unsplit_shards: the lists of files of the WebDatasets that came without a node splitter.
            Every rank must have the same lists.
    """

    def __init__(self, source: Any, plan: BatchPlan) -> None:
        # deepcopy's memo lists every object in the copy, so a stream inside a wrapper is found too.
        self._parts: dict[int, Any] = {}
        try:
            self.dataset = copy.deepcopy(source, self._parts)
        except TypeError:  # The stream holds a lock, a connection or an open file.
            self.dataset = copy.copy(source)
            self._parts = {}
        self._seed = plan.seed
        self._has_begun = False
        self.unsplit_shards: list[object] = []
        # A stream that `split_dataset_by_node` has split holds a DistributedConfig.
        configs = self._find("datasets.iterable_dataset", "DistributedConfig")
        are_split = [config.world_size > 1 for config in configs]
        pipelines = self._find("webdataset", "DataPipeline")
        are_split += [self._split(each, plan.world_size, len(pipelines)) for each in pipelines]
        self.splits_by_rank: bool | None = index_of(source).fact("splits_by_rank")
        if self.splits_by_rank is None and any(are_split):
            self.splits_by_rank = True

        # A WebDataset draws a random seed when it is built, which may be before `fit` sets the
        # run's seed. Stages with such a seed are treated as unseeded.
        drawn = [None, *(getattr(pipeline, "seed", None) for pipeline in pipelines)]
        self._shuffles = []
        self._seeded = []
        for pipeline in pipelines:
            wds = sys.modules["webdataset"]
            for stage in pipeline.pipeline:
                if isinstance(stage, wds.detshuffle | wds.ResampledShards):
                    self._seeded.append((stage, 0 if stage.seed in drawn else stage.seed))
                elif (
                    getattr(stage, "f", None) is wds.shuffle().f
                    and len(stage.args) < 3
                    and stage.kw.get("rng") is None
                    and stage.kw.get("seed") in drawn
                ):
                    self._shuffles.append(stage)

    def _find(self, module: str, name: str) -> list[Any]:
        """Return the copy's objects of a library's class. The library is not imported for this."""
        kind = getattr(sys.modules.get(module), name, ())
        return [part for part in self._parts.values() if isinstance(part, kind)]

    def _split(self, pipeline: Any, ranks: int, pipelines: int) -> bool:
        """Split a WebDataset by shard if that is even enough. Return whether it is now split."""
        wds = sys.modules["webdataset"]
        stages = pipeline.pipeline
        source = stages[0]
        is_wanted = True
        if wds.single_node_only in stages:
            self.unsplit_shards.append(getattr(source, "urls", None))
        # `with_epoch` sets the number of samples for one reader, so the user's choice is kept.
        if pipeline.nsamples > 0:
            is_wanted = wds.split_by_node in stages
        elif isinstance(source, wds.SimpleShardList) and pipelines == 1:
            is_wanted = divides_evenly(len(source.urls), ranks)
        pipeline.pipeline = []
        for stage in stages:
            if stage not in (wds.split_by_node, wds.single_node_only, wds.compat.check_empty):
                pipeline.pipeline.append(stage)
            elif is_wanted and ranks > 1 and stage is not wds.compat.check_empty:
                pipeline.pipeline.append(wds.split_by_node)
        return isinstance(source, wds.ResampledShards) or wds.split_by_node in pipeline.pipeline

    def begin(self, epoch: int) -> Iterator[Any]:
        """Start pass number `epoch` over the stream, and return its iterator."""
        for number, stage in enumerate(self._shuffles):
            generator = random.Random(seeding.derive_seed(self._seed, "shuffle", epoch, number))
            stage.kw = stage.kw | {"seed": None, "rng": generator}
        for number, (stage, own_seed) in enumerate(self._seeded):
            stage.seed = seeding.derive_seed(self._seed, own_seed, epoch, number)
            stage.epoch = -1
            stage.deterministic = True
        # Clear a loaded state, or Hugging Face would start every later pass from it too.
        if self._has_begun:
            for stream in self._find("datasets", "IterableDataset"):
                stream.load_state_dict(None)
        self._has_begun = True
        if index_of(self.dataset).fact("set_epoch"):
            self.dataset.set_epoch(epoch)
        return iter(self.dataset)
