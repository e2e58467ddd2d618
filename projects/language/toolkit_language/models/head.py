"""Running a causal model's output layer on the scored tokens only.

With a large vocabulary, that layer takes much of a step's time and most of its memory. Shapes: N
texts, L tokens, T scored tokens, D channels, V tokens in the vocabulary.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from toolkit.tasks import Shortcut

from .gpt import TiedHead

# With fewer tokens in the vocabulary, computing every logit costs less than choosing among them.
MIN_VOCABULARY = 4096
_LOGITS_AT_ONCE = 2**24
_WORDS_AT_ONCE = 4096

Forward = Callable[[], Tensor]
"""Runs the model on a batch, and returns its logits."""


class ScoredOnly(Shortcut):
    name = "the head on scored tokens only"
    is_on = False

    def switch(self, on: bool) -> None:
        self.is_on = on


class FusedGelu(Shortcut):
    """Computes GPT-2's GELU with one operator. transformers uses eight, and keeps four results."""

    name = "a fused GELU"

    def __init__(self, model: nn.Module) -> None:
        self.layers = [
            (parent, name, layer)
            for parent in model.modules()
            for name, layer in parent.named_children()
            if type(layer).__name__ == "NewGELUActivation"
        ]

    def switch(self, on: bool) -> None:
        for parent, name, layer in self.layers:
            setattr(parent, name, nn.GELU("tanh") if on else layer)


def of(model: object) -> Any:
    """Return the model's output layer, or None if it does not say which that is."""
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def is_plain(model: nn.Module, forward: Forward) -> bool:
    """Whether the logits are just a product with the head's weight. Some models cap them."""
    head = of(model)
    if type(head) not in (nn.Linear, TiedHead) or head.bias is not None:
        return False
    with head.register_forward_hook(lambda module, inputs, logits: torch.full_like(logits, 512)):
        return bool((forward() == 512).all())


def mean_loss(model: nn.Module, forward: Forward, scored: Tensor, labels: Tensor) -> Tensor:
    """Return the mean cross-entropy of `labels` (T,), for a head that `is_plain`."""
    head = of(model)
    features = []

    def intercept(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        features.append(inputs[0].flatten(0, 1)[scored])
        return inputs[0][:, :0].detach()

    with head.register_forward_pre_hook(intercept):
        forward()
    return _SummedCrossEntropy.apply(features[0], head.weight, labels) / len(labels)


class _SummedCrossEntropy(torch.autograd.Function):
    """The loss of features (T, D) and a weight (V, D), with only a few logits in memory at once.

    The gradients are found while a chunk's logits are at hand, so nothing is computed twice.
    """

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        total = features.new_zeros((), dtype=torch.float32)
        of_features = torch.zeros_like(features, dtype=torch.float32)
        of_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        count = math.ceil(len(features) * len(weight) / _LOGITS_AT_ONCE)
        chunks = (each.chunk(count) for each in (features, labels[:, None], of_features))
        for rows, wanted, of_rows in zip(*chunks, strict=True):
            # The softmax is computed in place, which spares a second tensor of this size.
            shares = linear(rows, weight).float()
            right = shares.sub_(shares.amax(1, keepdim=True)).gather(1, wanted)
            sums = shares.exp_().sum(1, keepdim=True)
            total += (sums.log() - right).sum()
            # The gradient of the logits is the probabilities, less 1 at the label.
            shares.div_(sums).scatter_(1, wanted, shares.gather(1, wanted) - 1)
            # Products over the whole vocabulary are slower, and one is as large as the weight.
            for start in range(0, len(weight), _WORDS_AT_ONCE):
                words = slice(start, start + _WORDS_AT_ONCE)
                part = shares[:, words].to(weight).contiguous()
                of_rows += linear(part, weight[words].T)
                if of_weight is not None:
                    of_weight[words] += linear(part.T, rows.T)
            del shares
        ctx.gradients = of_features.to(features), of_weight
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: object, scale: Tensor) -> tuple[Tensor, Tensor | None, None]:
        # They are scaled in place, so they can serve only one backward pass.
        of_features, of_weight = vars(ctx).pop("gradients")
        return of_features.mul_(scale), None if of_weight is None else of_weight.mul_(scale), None
