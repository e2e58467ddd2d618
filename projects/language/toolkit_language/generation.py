"""Continuing a prompt, one token after another."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from toolkit.modeling import hub

_CHECKED = 4  # So many tokens of a batch are compared with those of a prompt alone.

Tokens = list[int]


@dataclass
class Generator:
    """Draws the tokens that follow prompts, with the global random generator.

    Attributes:
        ends: The tokens at which generation stops.
        context: The model sees at most this many of the last tokens.
        max_tokens: The most tokens to generate.
        temperature: The logits are divided by this. 0 always takes the likeliest token.
        top_k: Sample from only this many of the likeliest tokens. 0 means all.
        top_p: Sample from the smallest set of likeliest tokens whose probabilities sum to this.
    """

    model: Any
    ends: Tokens
    context: int
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float = 1.0

    @torch.no_grad()
    def continue_all(self, prompts: list[Tokens]) -> list[Tokens]:
        """Generate the tokens after each prompt, in one batch where that gives the same ones."""
        fitting = [each for each in prompts if len(each) + self.max_tokens <= self.context]
        found = {}
        if len(fitting) > 1 and hasattr(self.model, "generate"):
            rows = self._generate(fitting, self.max_tokens)
            # Some models take padding for text. That would show most on the shortest prompt.
            shortest = min(fitting, key=len)
            [alone] = self._generate([shortest], min(self.max_tokens, _CHECKED))
            if alone == rows[fitting.index(shortest)][: len(alone)]:
                found = dict(zip(map(tuple, fitting), rows, strict=True))
        rows = [found.get(tuple(prompt)) or self._continue(prompt) for prompt in prompts]
        return [list(takewhile(lambda token: token not in self.ends, row)) for row in rows]

    def _continue(self, prompt: Tokens) -> Tokens:
        context = self.context
        new: Tokens = []
        while len(new) < self.max_tokens and not (new and new[-1] in self.ends):
            tokens = prompt + new
            if hasattr(self.model, "generate"):
                # The key-value cache of transformers cannot slide. When the context is full,
                # generation therefore restarts from the last half of the context.
                seen = tokens if len(tokens) <= context else tokens[-(context // 2) :]
                count = min(self.max_tokens - len(new), context + 1 - len(seen))
                new += self._generate([seen], count)[0]
            else:
                new.append(self.draw(self.model(self._tensor([tokens[-context:]]))[0, -1]))
        return new

    def _tensor(self, rows: list[Tokens]) -> Tensor:
        return torch.tensor(rows, device=next(self.model.parameters()).device)

    def draw(self, logits: Tensor) -> int:
        """Sample one token from the logits (V,)."""
        if not self.temperature:
            return int(logits.argmax())
        scores, tokens = logits.cpu().double().topk(min(self.top_k or len(logits), len(logits)))
        shares = (scores / self.temperature).softmax(0)
        shares[shares.cumsum(0) - shares >= self.top_p] = 0
        return int(tokens[shares.multinomial(1)])

    def _generate(self, prompts: list[Tokens], count: int) -> list[Tokens]:
        """Generate with transformers' own loop, which caches earlier tokens' keys and values."""
        width = max(map(len, prompts))
        inputs = self._tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts])
        with hub.quiet():
            outputs = self.model.generate(
                input_ids=inputs.clamp(min=0),
                attention_mask=(inputs >= 0).long(),
                max_new_tokens=count,
                eos_token_id=self.ends or None,
                pad_token_id=0,
                repetition_penalty=1.0,
                num_beams=1,
                do_sample=self.temperature > 0,
                temperature=float(self.temperature),
                top_k=self.top_k,
                top_p=self.top_p,
            )
        return outputs[:, width:].tolist()
