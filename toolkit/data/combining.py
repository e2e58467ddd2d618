"""Training loaders that combine other loaders, for a task that learns from several datasets."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping

import torch

from toolkit.utils import State, UserError, seeding

from .batches import Chunk
from .loader import Steps, TrainLoader

_STEPS_PER_DRAW = 4096


class _Combination(TrainLoader):
    def __init__(self, loaders: Mapping[str, TrainLoader]) -> None:
        self.loaders = dict(loaders)
        first, *_ = loaders.values()
        super().__init__(first.plan)
        self.steps_per_epoch = first.steps_per_epoch

    def state_dict(self) -> State:
        return {name: loader.state_dict() for name, loader in self.loaders.items()}

    def load_state_dict(self, state: State) -> None:
        for name, loader in self.loaders.items():
            loader.load_state_dict(state[name])


class PairedLoader(_Combination):
    """A loader whose every step has a batch from each of several loaders.

    Use it, for example, to train on labelled and unlabelled data together. Each batch is a dict
    from a loader's name to that loader's batch. To give one loader another batch size, build it
    with `dataclasses.replace(plan, batch_size=...)`.

    Args:
        loaders: the loaders, by name. The first one sets the length of an epoch and the `count` of
            each chunk.
    """

    def steps(self, start: int) -> Steps:
        for step in zip(*(loader.steps(start) for loader in self.loaders.values()), strict=True):
            yield [
                Chunk(
                    {name: c.batch for name, c in zip(self.loaders, own, strict=True)}, own[0].count
                )
                for own in zip(*step, strict=True)
            ]


class MixedLoader(_Combination):
    """A loader that takes each step from one of several loaders, chosen at random.

    Each batch is a pair of the chosen loader's name and that loader's batch. An epoch is as long as
    the loaders' epochs together, and has no length if one of them is a stream.

    Args:
        loaders: the loaders, by name.
        weights: how often each loader is chosen relative to the others, by name. By default the
            weights are the loaders' epoch lengths, or all equal if one loader is a stream.

    Raises:
        UserError: if `weights` does not have exactly one positive weight for each loader.
    """

    def __init__(
        self, loaders: Mapping[str, TrainLoader], weights: Mapping[str, float] | None = None
    ) -> None:
        super().__init__(loaders)
        lengths = {name: loader.steps_per_epoch or 0 for name, loader in loaders.items()}
        self.steps_per_epoch = sum(lengths.values()) if all(lengths.values()) else None
        weights = weights or (lengths if self.steps_per_epoch else dict.fromkeys(lengths, 1))
        if weights.keys() != lengths.keys() or not min(weights.values()) > 0:
            raise UserError(f"MixedLoader needs a positive weight for each of {list(lengths)}.")
        self._weights = torch.tensor([weights[name] for name in lengths], dtype=torch.float64)

    def _choices(self) -> Iterator[str]:
        names = list(self.loaders)
        for block in itertools.count():
            generator = seeding.generator(self.plan.seed, "mixture", block)
            drawn = self._weights.multinomial(
                _STEPS_PER_DRAW, replacement=True, generator=generator
            )
            yield from (names[index] for index in drawn.tolist())

    def steps(self, start: int) -> Steps:
        choices = self._choices()
        taken = Counter(itertools.islice(choices, start))
        steps = {name: loader.steps(taken[name]) for name, loader in self.loaders.items()}
        for name in choices:
            yield [Chunk((name, batch), count) for batch, count in next(steps[name])]
