"""Continuing a prompt, one token after another."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.config import CfgNode
from toolkit.modeling import hub

_CHECKED = 4  # So many tokens of a batch are compared with those of a prompt alone.


@dataclasses.dataclass(frozen=True)
class Drawing:
    """Settings for sampling tokens.

    Attributes:
        max_tokens: The most tokens to generate.
        temperature: The logits are divided by this. 0 always takes the likeliest token.
        top_k: Sample from only this many of the likeliest tokens. 0 means all.
        top_p: Sample from the smallest set of likeliest tokens whose probabilities sum to this.
    """

    max_tokens: int
    temperature: float
    top_k: int
    top_p: float = 1.0

    @classmethod
    def of(cls, cfg: CfgNode, **changes: Any) -> "Drawing":
        """Return the settings of `TEXT.SAMPLE`, overridden by the `changes` that are not None."""
        keys = cfg.TEXT.SAMPLE
        given = {name: value for name, value in changes.items() if value is not None}
        return dataclasses.replace(cls(keys.MAX_TOKENS, keys.TEMPERATURE, keys.TOP_K), **given)

    def draw(self, logits: Tensor) -> int:
        """Sample one token from the logits (V,), using the global random generator."""
        if not self.temperature:
            return int(logits.argmax())
        scores, tokens = logits.cpu().double().topk(min(self.top_k or len(logits), len(logits)))
        shares = (scores / self.temperature).softmax(0)
        shares[shares.cumsum(0) - shares >= self.top_p] = 0
        return int(tokens[torch.multinomial(shares, 1)])


def continue_all(
    model: nn.Module, ends: list[int], prompts: list[list[int]], context: int, drawing: Drawing
) -> list[list[int]]:
    """Generate the tokens that follow each prompt, in one batch where that gives the same ones."""
    fitting = [each for each in prompts if len(each) + drawing.max_tokens <= context]
    found = {}
    if len(fitting) > 1 and hasattr(model, "generate"):
        rows = _generate(model, fitting, drawing.max_tokens, ends, drawing)
        found = {tuple(prompt): row for prompt, row in zip(fitting, rows, strict=True)}
        # Some models take padding for text. The shortest prompt, which has the most, would show it.
        shortest = min(fitting, key=len)
        (alone,) = _generate(model, [shortest], min(drawing.max_tokens, _CHECKED), ends, drawing)
        if alone != found[tuple(shortest)][: len(alone)]:
            found = {}
    rows = [found.get(tuple(p)) or _continue(model, ends, p, context, drawing) for p in prompts]
    return [list(itertools.takewhile(lambda token: token not in ends, row)) for row in rows]


def _continue(
    model: nn.Module, ends: list[int], prompt: Sequence[int], context: int, drawing: Drawing
) -> list[int]:
    """Generate the tokens that follow `prompt`, until there is one of `ends` among them.

    The model sees at most the last `context` tokens.
    """
    tokens, device = list(prompt), next(model.parameters()).device
    while (wanted := drawing.max_tokens - (len(tokens) - len(prompt))) > 0:
        if hasattr(model, "generate"):
            # The key-value cache of transformers cannot slide. When the context is full, generation
            # therefore restarts from the last half of the context.
            seen = tokens[-(context if len(tokens) <= context else context // 2) :]
            count = min(wanted, context + 1 - len(seen))
            new = _generate(model, [seen], count, ends, drawing)[0]
        else:
            logits = model(torch.tensor([tokens[-context:]], device=device))
            new = [drawing.draw(logits[0, -1])]
        tokens += new
        if tokens[-1] in ends:
            break
    return tokens[len(prompt) :]


def _generate(
    model: Any, prompts: list[list[int]], count: int, ends: list[int], drawing: Drawing
) -> list[list[int]]:
    """Generate with transformers' own loop, which caches earlier tokens' keys and values."""
    options: dict[str, Any] = {"do_sample": drawing.temperature > 0}
    if drawing.temperature:
        options |= {name: getattr(drawing, name) for name in ("temperature", "top_k", "top_p")}
    width = max(map(len, prompts))
    inputs = torch.tensor([[-1] * (width - len(p)) + p for p in prompts], device=model.device)
    with hub.quiet():
        outputs = model.generate(
            input_ids=inputs.clamp(min=0),
            attention_mask=(inputs >= 0).long(),
            max_new_tokens=count,
            eos_token_id=ends or None,
            pad_token_id=0,
            repetition_penalty=1.0,
            num_beams=1,
            **options,
        )
    return list(outputs[:, width:].tolist())
