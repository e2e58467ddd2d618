import itertools
import random

import numpy as np
import pytest
import torch

from toolkit.config import build_component
from toolkit.data import SAMPLER_REGISTRY, BatchPlan, MapLoader, StreamLoader, eval_batches
from toolkit.utils import UserError, seeding
from toolkit.utils.tree import to_device


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(()).item()])


class Counting(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(20))


class SplitsByWorker(Counting):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        return iter(range(20) if info is None else range(info.id, 20, info.num_workers))


class Files(torch.utils.data.IterableDataset):
    """Splits itself into uneven parts, and keeps its own position."""

    reads = 0

    def __init__(self, files=((0, 1, 2, 3, 4, 5, 6), (7, 8), (9, 10, 11))):
        self.files, self.position = files, 0

    def shard(self, num_shards, index):
        return Files(self.files[index::num_shards])

    def __iter__(self):
        for item in sum(self.files, ())[self.position :]:
            self.position += 1
            Files.reads += 1
            yield item
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def take(loader, start, count):
    steps = loader.steps(start)
    return [torch.cat([chunk.batch for chunk in step]) for step in itertools.islice(steps, count)]


def test_samples_depend_on_position_alone():
    whole = take(MapLoader(Noisy(), BatchPlan(7)), 0, 7)
    plans = [BatchPlan(7, 2, rank=rank, world_size=3, num_workers=rank) for rank in range(3)]
    parts = [take(MapLoader(Noisy(), plan), 2, 5) for plan in plans]
    assert all(map(torch.equal, whole[2:], map(torch.cat, zip(*parts, strict=True))))
    first, second = torch.cat(whole[:3]), torch.cat(whole[3:6])
    assert len(set(first[:, 0].tolist())) == 21 and not torch.equal(first[:, 0], second[:, 0])
    assert len(set(torch.cat([first, second])[:, 1:].flatten().tolist())) == 126


def test_a_generator_that_is_first_used_late_is_still_seeded_for_each_sample():
    class Rarely(Noisy):
        def __getitem__(self, index):
            noise = np.random.rand() if index in (9, 10, 20) else 0.0
            return torch.tensor([noise, random.random() if index > 16 else 0.0])

    def collate(samples):
        return torch.stack(samples) + torch.rand(())

    expected = []
    for first in 0, 7, 14:
        samples = []
        for index in range(first, first + 7):
            seeding.seed_host(seeding.derive_seed(0, "sample", 0, index))
            samples.append(Rarely()[index])
        expected.append(collate(samples))
    for start, workers in (0, 0), (1, 2), (2, 0):
        loader = MapLoader(Rarely(), BatchPlan(7, num_workers=workers), range(23), collate)
        assert torch.equal(torch.cat(take(loader, start, 3 - start)), torch.cat(expected[start:]))


@pytest.mark.parametrize("chunks", [1, 3])
def test_tensors_are_indexed_to_the_batches_of_a_dataloader(chunks, monkeypatch):
    images = torch.randn(30, 2, 3, 3).contiguous(memory_format=torch.channels_last)
    whole = torch.utils.data.TensorDataset(images, torch.arange(30))
    dataset = torch.utils.data.Subset(
        torch.utils.data.Subset(whole, range(29, 0, -1)), range(3, 25)
    )
    expected = list(torch.utils.data.DataLoader(dataset, 7))
    monkeypatch.setattr(type(whole), "__getitem__", None)  # No single row may be read.
    loader = MapLoader(dataset, BatchPlan(7, chunks, drop_last=False), range(22))
    assert loader.steps_per_epoch == 4
    for step, batch in zip(loader.steps(0), expected, strict=False):
        columns = zip(*(chunk.batch for chunk in step), strict=True)
        torch.testing.assert_close([torch.cat(each) for each in columns], batch, check_stride=True)


@pytest.mark.parametrize(
    "item",
    [
        lambda i: (np.full(3, i, np.float32), np.int64(i)),
        lambda i: {"x": np.arange(6).reshape(2, 3).T * i, "y": np.float64(i), "name": str(i)},
        lambda i: [np.full(2, i, np.float32 if i else np.int64), np.float32(i), i],
    ],
)
def test_arrays_are_collated_as_torch_does(item):
    items = list(map(item, range(4)))
    (batch,) = eval_batches(items, BatchPlan(4))
    assert repr(batch) == repr(torch.utils.data.default_collate(items))


def test_a_last_batch_that_is_too_small_to_divide_goes_to_every_rank():
    plans = [BatchPlan(8, rank=rank, world_size=2, drop_last=False) for rank in range(2)]
    steps = [take(MapLoader(list(range(9)), plan, range(9)), 0, 2) for plan in plans]
    assert [[batch.tolist() for batch in own] for own in steps] == [
        [[0, 1, 2, 3], [8]],
        [[4, 5, 6, 7], [8]],
    ]


def test_loading_leaves_the_global_generators_alone():
    def draws(load):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        load()
        return torch.rand(()).item(), random.random(), np.random.rand()

    for workers in (0, 1):
        plan = BatchPlan(7, num_workers=workers, test_batch_size=8)
        assert draws(lambda plan=plan: take(MapLoader(Noisy(), plan), 0, 2)) == draws(list)
        assert draws(lambda plan=plan: list(eval_batches(Noisy(), plan))) == draws(list)


@pytest.mark.parametrize("dataset", [Counting(), SplitsByWorker()])
def test_a_stream_is_split_over_ranks_and_workers(dataset):
    plans = [BatchPlan(10, rank=rank, world_size=2, num_workers=2) for rank in range(2)]
    seen = [step for plan in plans for step in take(StreamLoader(dataset, plan), 0, 2)]
    assert sorted(torch.cat(seen).tolist()) == list(range(20))


def test_a_short_shard_starts_again_and_an_empty_one_is_named():
    loader = StreamLoader(Files(), BatchPlan(9, rank=1, world_size=3))
    assert torch.cat(take(loader, 0, 2)).tolist() == [7, 8, 7, 8, 7, 8]
    with pytest.raises(UserError, match="Shard 3 of 4"):
        take(StreamLoader(Files(), BatchPlan(4, rank=3, world_size=4)), 0, 1)


@pytest.mark.parametrize(("stop", "read_again"), [(1, 4), (3, 12), (4, 4)])
def test_a_stream_with_state_reads_only_a_few_items_again(stop, read_again):
    first, second = StreamLoader(Files(), BatchPlan(4)), StreamLoader(Files(), BatchPlan(4))
    take(first, 0, stop)
    second.load_state_dict(first.state_dict())
    Files.reads = 0
    assert torch.cat(take(second, stop, 2)).tolist() == [(4 * stop + i) % 12 for i in range(8)]
    assert Files.reads == read_again + 8


@pytest.mark.parametrize(
    ("dataset", "size"), [(list(range(7)), 7), (Counting(), 20), (Files(), 12)]
)
@pytest.mark.parametrize("cap", [None, 5])
def test_evaluation_sees_each_sample_once(dataset, size, cap):
    plans = [
        BatchPlan(1, rank=r, world_size=8, test_batch_size=2, max_test_samples=cap)
        for r in range(8)
    ]
    seen = torch.cat([batch for plan in plans for batch in eval_batches(dataset, plan)])
    assert sorted(seen.tolist()) == list(range(cap or size))


@pytest.mark.parametrize(
    ("spec", "share"),
    [
        ("shuffle", 0.1),
        ("class_balanced", 0.5),
        ({"NAME": "class_balanced", "ARGS": {"power": 0.5}}, 0.25),
        ({"NAME": "weighted", "ARGS": {"class_weights": [1, 27]}}, 0.75),
        ("weighted", 1.0),
    ],
)
def test_samplers_draw_the_rare_class_in_proportion(spec, share):
    dataset = torch.utils.data.TensorDataset(torch.zeros(5000))
    dataset.labels = dataset.weights = (torch.arange(5000) < 500).long()
    sampler = build_component(SAMPLER_REGISTRY, spec, dataset=dataset)
    order = sampler(torch.Generator().manual_seed(0))
    assert len(order) == 5000
    assert dataset.labels[order].float().mean() == pytest.approx(share, abs=0.025)


def test_ragged_objects_move_themselves():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])
    moved = to_device({"words": packed, "rest": [torch.ones(1), "name"]}, torch.device("meta"))
    assert moved["words"].data.is_meta and moved["words"].batch_sizes.is_cpu
    assert moved["rest"][0].is_meta and moved["rest"][1] == "name"
