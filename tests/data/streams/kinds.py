"""A plugin with a stream of each kind. Every one holds the samples numbered 0 to 47."""

import io
import json
import random
import tarfile
import threading
from pathlib import Path

import torch
import torch.distributed as dist
import webdataset as wds
from datasets.distributed import split_dataset_by_node
from datasets.io.json import JsonDatasetReader
from torch.utils.data import IterableDataset, get_worker_info

from toolkit.data import DATASET_REGISTRY
from toolkit.utils import comm

SIZE = 48


def write_files(folder):
    """The samples as tar and JSON-lines files, cut into one, three and four of each."""
    for parts in 1, 3, 4:
        for part, numbers in enumerate(torch.arange(SIZE).chunk(parts)):
            lines = [json.dumps({"number": number}) for number in numbers.tolist()]
            Path(folder, f"of{parts}-{part}.jsonl").write_text("\n".join(lines))
            with tarfile.open(Path(folder, f"of{parts}-{part}.tar"), "w") as tar:
                for number, line in zip(numbers.tolist(), lines, strict=True):
                    entry = tarfile.TarInfo(f"{number}.json")
                    entry.size = len(line)
                    tar.addfile(entry, io.BytesIO(line.encode()))


def files(folder, parts, suffix):
    return sorted(map(str, Path(folder).glob(f"of{parts}-*.{suffix}")))


def sample(number):
    inputs = torch.randn(6, generator=torch.Generator().manual_seed(number))
    return {"inputs": inputs, "labels": number % 3, "number": number}


def from_tar(item):
    return sample(json.loads(item["json"])["number"])


def from_row(row):
    return sample(row["number"])


def web(folder, parts=4, urls=None, **options):
    options = {"shardshuffle": False} | options
    return wds.WebDataset(urls or files(folder, parts, "tar"), **options).map(from_tar)


def hugging_face(folder, parts=4):
    names = files(folder, parts, "jsonl")
    cache = str(Path(folder, "cache"))
    return JsonDatasetReader(names, cache_dir=cache, streaming=True).read().map(from_row)


def by_node(stream):
    return split_dataset_by_node(stream, comm.get_rank(), comm.get_world_size())


class Plain(IterableDataset):
    def numbers(self):
        return list(range(SIZE))

    def __iter__(self):
        return map(sample, self.numbers())


class GloballyShuffled(Plain):
    def numbers(self):
        return random.sample(range(SIZE), SIZE)


class ByWorker(GloballyShuffled):
    def numbers(self):
        info = get_worker_info()
        return super().numbers()[info.id :: info.num_workers] if info else super().numbers()


class ByRankAndWorker(ByWorker):
    def numbers(self):
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        return super().numbers()[rank::ranks]


class ByRankWhenBuilt(Plain):
    def __init__(self):
        self.own = list(comm.shard(SIZE))

    def numbers(self):
        return self.own


class ShardReplacesItsOwnSplit(ByRankWhenBuilt):
    def shard(self, num_shards, index):
        self.own = list(range(index, SIZE, num_shards))


class FewerFilesThanRanks(Plain):
    own = range(SIZE)

    def shard(self, num_shards, index):
        self.own = range(0 if index else SIZE)

    def numbers(self):
        return self.own


class CountsItsPasses(Plain):
    passes = 0

    def numbers(self):
        self.passes += 1
        return random.Random(self.passes).sample(range(SIZE), SIZE)


class KeepsAGenerator(Plain):
    def __init__(self):
        self.generator = random.Random(0)

    def __iter__(self):
        left = list(range(SIZE))
        while left:
            yield sample(left.pop(self.generator.randrange(len(left))))


class HoldsALock(Plain):
    def __init__(self):
        self.lock = threading.Lock()


class Unseeded(Plain):
    def numbers(self):
        return random.Random().sample(range(SIZE), SIZE)


class ShuffledByRank(Plain):
    def numbers(self):
        return random.Random(comm.get_rank()).sample(range(SIZE), SIZE)


class Wrapper(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


class StatefulWrapper(Wrapper):
    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


BY_NODE = {"nodesplitter": wds.split_by_node}

KINDS = {
    "plain": lambda _: Plain(),
    "globally shuffled": lambda _: GloballyShuffled(),
    "by worker": lambda _: ByWorker(),
    "by rank and worker": lambda _: ByRankAndWorker(),
    "by rank when built": lambda _: ByRankWhenBuilt(),
    "shard replaces its own split": lambda _: ShardReplacesItsOwnSplit(),
    "fewer files than ranks": lambda _: FewerFilesThanRanks(),
    "counts its passes": lambda _: CountsItsPasses(),
    "keeps a generator": lambda _: KeepsAGenerator(),
    "holds a lock": lambda _: HoldsALock(),
    "web": web,
    "web by node": lambda folder: web(folder, **BY_NODE),
    "web by node, one shard": lambda folder: web(folder, 1, **BY_NODE),
    "web by node, three shards": lambda folder: web(folder, 3, **BY_NODE),
    "web, own shards": lambda folder: web(
        folder,
        urls=files(folder, 4, "tar")[comm.get_rank() :: comm.get_world_size()],
        nodesplitter=None,
    ),
    "web shuffled": lambda folder: web(folder, shardshuffle=4, **BY_NODE).shuffle(16),
    "web shuffled, no splitter": lambda folder: Wrapper(
        web(folder, shardshuffle=4, detshuffle=True, nodesplitter=None).shuffle(16)
    ),
    "hf": hugging_face,
    "hf wrapped": lambda folder: StatefulWrapper(hugging_face(folder)),
    "hf, one file": lambda folder: hugging_face(folder, 1),
    "hf, three files": lambda folder: hugging_face(folder, 3),
    "hf shuffled": lambda folder: hugging_face(folder).shuffle(seed=1, buffer_size=16),
    "hf by node": lambda folder: by_node(hugging_face(folder)),
    "hf by node, three files": lambda folder: by_node(hugging_face(folder, 3)),
}
"""One pass over each of these, on all ranks together, gives each sample once."""

UNSPLITTABLE = {"shuffled by rank": lambda _: ShuffledByRank()}


@DATASET_REGISTRY.register
def stream_of_kind(kind: str, folder: str):
    stream = Wrapper(KINDS[kind](folder)) if kind.startswith("web") else KINDS[kind](folder)
    stream.classes = ("a", "b", "c")
    return stream
