"""The base class of methods that learn from a chosen and a rejected response."""

import copy
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from toolkit.evaluation import EvaluatorSpecs, MeansEvaluator
from toolkit.tasks import Phase
from toolkit.utils import UserError, events

from .causal import CausalLanguageTask
from .data.corpus import Batch
from .data.examples import Preferences

Values = dict[str, Tensor]


class PreferenceTask(CausalLanguageTask):
    """Trains a causal model on records of `prompt`, `chosen` and `rejected`.

    A subclass implements `compare`. The model runs without dropout, because that would set it apart
    from its reference from the first step on.

    Attributes:
        reference: The model as it was at the start. It shares the weights that do not train, so
            under LoRA it holds only the adapters. Checkpoints leave it out.
    """

    sample_noun = "pairs"
    tokenized = Preferences
    evaluates_with_training_modules = True

    def compare(self, batch: Batch) -> Values:
        """Return values (N,) for the N pairs. `loss` is trained, and all means are logged."""
        raise NotImplementedError

    def log_probs(self, batch: Batch, reference: bool = False) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities (N,) of the chosen and of the rejected responses.

        Args:
            batch: A batch of N pairs. Its `labels` (2N, L) are -100 outside the responses.
            reference: Whether to ask the reference model, and not the one that trains.
        """
        labels = batch["labels"]
        scored = batch["scored"]
        with torch.set_grad_enabled(torch.is_grad_enabled() and not reference):
            logits = self.scored_logits(batch, self.reference if reference else self.model)
        losses = cross_entropy(logits, labels.flatten()[scored], reduction="none")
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

    def phases(self) -> list[Phase]:
        """Return one phase, whose loss is averaged over pairs."""
        return [Phase("train", self.loss)]

    def loss(self, batch: Batch) -> Tensor:
        """Return the mean of `compare`'s `loss`, and log the means of its other values."""
        values = self.compare(batch)
        loss = values.pop("loss").float().mean()
        for name, each in values.items():
            events.log(name, each.detach().float().mean())
        return loss

    def inference(self, batch: Batch) -> Any:
        """Return `compare(batch)`."""
        return self.compare(batch)

    def default_evaluators(self) -> EvaluatorSpecs:
        """Return the evaluator that averages the values of `compare`."""
        return [MeansEvaluator()]
