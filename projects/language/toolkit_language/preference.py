"""The base class of methods that learn from a chosen and a rejected response."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from toolkit.config import CfgNode
from toolkit.evaluation import Evaluator
from toolkit.tasks import Phase
from toolkit.utils import UserError, comm, events

from .causal import CausalLanguageTask
from .data.encoding import Encoding
from .data.examples import Preferences
from .data.sources import Source


class PreferenceTask(CausalLanguageTask):
    """Trains a causal model on records of `prompt`, `chosen` and `rejected`.

    A subclass implements `compare`. The model runs without dropout, because that would set it apart
    from its reference from the first step on.

    Attributes:
        reference: The model as it was at the start. It shares the weights that do not train, so
            under LoRA it holds only the adapters. Checkpoints leave it out.
    """

    sample_noun = "pairs"
    evaluates_with_training_modules = True

    def compare(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return values (N,) for the N pairs. `loss` is trained, and all means are logged."""
        raise NotImplementedError

    def log_probs(self, batch: Mapping[str, Any], reference: bool = False) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities (N,) of the chosen and of the rejected responses.

        Args:
            batch: A batch of N pairs. Its `labels` (2N, L) are -100 outside the responses.
            reference: Whether to ask the reference model, and not the one that trains.
        """
        labels, scored = batch["labels"], batch["scored"]
        with torch.set_grad_enabled(torch.is_grad_enabled() and not reference):
            logits = self.scored_logits(batch, self.reference if reference else self.model)
        losses = cross_entropy(logits.float(), labels.flatten()[scored], reduction="none")
        by_position = losses.new_zeros(labels.numel()).index_copy(0, scored, losses)
        chosen, rejected = by_position.view_as(labels).sum(1).neg().chunk(2)
        return chosen, rejected

    def build_training_modules(self) -> None:
        """Add the reference model."""
        if self.cfg.LORA.DROPOUT:
            raise UserError(f"{self.cfg.TASK.NAME} trains without dropout. Set LORA.DROPOUT to 0.")
        shared = {id(each): each for each in self.model.parameters() if not each.requires_grad}
        self.reference = copy.deepcopy(self.model, shared).requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        """Keep the models in eval mode, which turns their dropout off."""
        super().train(False)
        self.training = mode
        return self

    @classmethod
    def tokenized(
        cls,
        cfg: CfgNode,
        sources: Sequence[Source],
        encoding: Encoding,
        info: Mapping[str, Any] | None,
    ) -> Preferences:
        """Return the sources' pairs of responses."""
        return Preferences(cfg, sources, encoding, cls.wants_chat(cfg, info))

    def phases(self) -> list[Phase]:
        """Return one phase, whose loss is averaged over pairs."""
        return [Phase("train", self.loss)]

    def loss(self, batch: Mapping[str, Any]) -> Tensor:
        """Return the mean of `compare`'s `loss`, and log the means of its other values."""
        means = {name: values.float().mean() for name, values in self.compare(batch).items()}
        loss = means.pop("loss")
        for name, mean in means.items():
            events.log(name, mean.detach())
        return loss

    def inference(self, batch: Mapping[str, Any]) -> Any:
        """Return `compare(batch)`."""
        return self.compare(batch)

    def default_evaluators(self) -> list[Any]:
        """Return the evaluator that averages the values of `compare`."""
        return [PairMeans()]


class PairMeans(Evaluator):
    """Reports the mean over all pairs of each value that `PreferenceTask.compare` returns."""

    best_metric = "loss"

    def reset(self) -> None:
        self._values: list[dict[str, Tensor]] = []

    def process(self, inputs: Any, outputs: Mapping[str, Tensor]) -> None:
        self._values.append({name: values.cpu().double() for name, values in outputs.items()})

    def evaluate(self) -> dict[str, float]:
        batches = [batch for of_rank in comm.all_gather(self._values) for batch in of_rank]
        values = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
        means = {name: float(each.mean()) for name, each in values.items()}
        return means | {"num_samples": len(values["loss"])}
