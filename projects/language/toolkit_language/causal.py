"""Causal language modelling: each token predicts the next."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from toolkit.config import CfgNode
from toolkit.data import SAMPLER_REGISTRY
from toolkit.engine import HookBase
from toolkit.modeling import MODEL_REGISTRY, evaluation_mode
from toolkit.tasks import TASK_REGISTRY, Phase
from toolkit.utils import (
    ArgumentParser,
    PredictionRequest,
    SampleRequest,
    UserError,
    comm,
    file_io,
    number,
    seeding,
)

from .data.corpus import IGNORE, NextTokens, read_corpus
from .data.encoding import Encoding
from .data.inputs import texts_to_predict
from .data.sources import Source
from .evaluators import Perplexity
from .generation import Drawing, continue_tokens
from .task import TextTask, differ

_BETWEEN_SAMPLES = "\n" + "-" * 40 + "\n"


@TASK_REGISTRY.register(name="causal_lm")
class CausalLanguageTask(TextTask):
    """Trains `MODEL` to predict the next token, on packed text or on prompts and responses.

    The model is called with `input_ids` (N, L) and returns logits (N, L, V), for N texts of L
    tokens and a vocabulary of V. A batch also has `labels` (N, L), which hold the next token at
    each position or -100 where nothing is scored, and `count`, the number of scored labels.

    Args:
        cfg: The run's config.
        info: Facts about the training data, including the tokenizer, as `describe` returns them.

    Raises:
        UserError: If the model's output for a token depends on later tokens, or if `info` does not
            come from a text task.
    """

    sample_noun = "samples"

    def __init__(self, cfg: CfgNode, info: Mapping[str, Any]) -> None:
        super().__init__(cfg, info)
        self.model = self.build(MODEL_REGISTRY, cfg.MODEL)
        self._refuse_a_model_that_sees_ahead()

    def _refuse_a_model_that_sees_ahead(self) -> None:
        """An encoder such as BERT can see each label in its input, so it would seem perfect."""
        size = self.info["vocab_size"]
        texts = (torch.tensor([[0, 1, 2, 3], [0, 1, 4, 5]]) + size // 2) % size
        with evaluation_mode(self.model):
            logits = self.logits(texts.to(self.device))
        if differ(logits[0, :2], logits[1, :2]):
            raise UserError(
                f"MODEL.NAME {self.cfg.MODEL.NAME} is not causal: its output for a token depends "
                "on later tokens. Use a decoder, such as gpt or hf/distilbert/distilgpt2."
            )

    # Data

    @classmethod
    def tokenized(
        cls,
        cfg: CfgNode,
        sources: Sequence[Source],
        encoding: Encoding,
        info: Mapping[str, Any] | None,
    ) -> NextTokens:
        """Return the sources as packed text, or as pairs if they have prompts and responses."""
        return read_corpus(cfg, sources, encoding, training=info is None)

    def build_sampler(self, dataset: Any) -> Any:
        """Return the configured sampler. Packed text is shuffled in place of being `grouped`."""
        if self.cfg.DATALOADER.SAMPLER.NAME.lower() == "grouped" and dataset.is_sequence:
            # Packed windows all have the same length, so there is nothing to group by.
            return self.build(SAMPLER_REGISTRY, "shuffle", dataset=dataset)
        return super().build_sampler(dataset)

    # Training and evaluation

    def phases(self) -> list[Phase]:
        """Return one phase, whose loss is averaged over scored tokens and not over samples."""
        return [Phase("train", self.loss, count=lambda batch: batch["count"])]

    def loss(self, batch: Mapping[str, Any]) -> Tensor:
        """Return the mean cross-entropy over the batch's scored tokens, in nats."""
        logits = self.inference(batch).flatten(0, 1).float()
        return cross_entropy(logits, batch["labels"].flatten(), ignore_index=IGNORE)

    def inference(self, batch: Mapping[str, Any]) -> Tensor:
        """Return the logits (N, L, V) of the token that follows each position."""
        return self.logits(batch["input_ids"])

    def default_evaluators(self) -> list[Any]:
        """Return the evaluator that reports `loss` and `perplexity`."""
        return [Perplexity()]

    def hooks(self) -> list[Any]:
        """Return the hook that logs sample continuations every `TEXT.SAMPLE.PERIOD`."""
        return [LogSamples(self)]

    # Generation

    @torch.no_grad()
    def complete(self, prompt: str, seed: int = 0, **drawing: Any) -> str:
        """Generate a continuation of `prompt`. The task must be in eval mode.

        Args:
            prompt: The text to continue. If it is longer than the context, only its end is used.
            seed: The seed for sampling. The global random generators are left unchanged.
            **drawing: Any of `max_tokens`, `temperature`, `top_k` and `top_p`. They override the
                `TEXT.SAMPLE` keys.

        Returns:
            The generated text, without the prompt.

        Raises:
            UserError: If the tokenizer is `characters` and the prompt has a character that the
                training text lacked.
        """
        tokenizer, context = self.encoding.tokenizer, self.encoding.max_length
        opening = tokenizer.opening(tokenizer.encode([prompt])[0].tolist(), context)
        with seeding.isolated_rng(seed):
            how = Drawing.of(self.cfg, **drawing)
            new = continue_tokens(self.model, tokenizer, opening, context, how)
        # Decode the prompt too, because some tokenizers drop the space before a text's first token.
        return tokenizer.decode([*opening, *new])[len(tokenizer.decode(opening)) :]

    def add_sample_flags(self, parser: ArgumentParser) -> None:
        """Declare the flags of `toolkit sample`, whose defaults are in `TEXT.SAMPLE`."""
        add = parser.add_argument
        add("--prompt", "--text", dest="prompts", action="append", help="repeat it for several")
        add("--max-tokens", "--max-new-tokens", type=number(int, 1), help="the most to generate")
        add("--temperature", type=number(float, 0), help="0 takes the likeliest token")
        add("--top-k", type=number(int, 0), help="draw from this many likeliest tokens; 0 is all")
        add("--top-p", type=number(float, 1e-6, 1), help="or from those with this much probability")

    def write_samples(self, request: SampleRequest) -> None:
        """Print each prompt with its continuation, for `toolkit sample`.

        An `--output` that ends in `.txt` receives all the samples. Any other `--output` is a
        folder, which receives one file for each sample.
        """
        flags = ("max_tokens", "temperature", "top_k", "top_p")
        prompts = request.prompts or self.cfg.TEXT.SAMPLE.PROMPTS or [""]
        drawing, own = {name: getattr(request, name) for name in flags}, []
        for index in comm.shard(request.count or len(prompts)):
            prompt, seed = prompts[index % len(prompts)], seeding.derive_seed(request.seed, index)
            own.append(prompt + self.complete(prompt, seed, **drawing))
        texts = [text for part in comm.all_gather(own) for text in part]
        if not comm.is_main_process():
            return
        whole = _BETWEEN_SAMPLES.join(texts) + "\n"
        # A model can generate control characters, which a terminal would treat as commands.
        sys.stdout.write("".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in whole))
        if request.output.suffix.lower() == ".txt":
            file_io.write_text(request.output, whole)
        elif not request.output_is_default:
            for index, text in enumerate(texts):
                file_io.write_text(request.output / f"{index:05d}.txt", text)

    def write_predictions(self, request: PredictionRequest) -> None:
        """Write the greedy continuation of each prompt, for `toolkit predict`."""
        request.refuse_all_but()
        prompts = texts_to_predict(self.cfg, request.inputs, "PROMPT_COLUMN")
        batches = request.batches(prompts, lambda prompt: self.complete(prompt, temperature=0))
        rows = (row for batch in batches for row in batch)
        request.write_rows(["prompt", "continuation"], rows, "".join)


class LogSamples(HookBase):
    """Logs the model's continuations of a few prompts, using the same seeds every time."""

    def __init__(self, task: CausalLanguageTask) -> None:
        self.task = task

    def before_train(self) -> None:
        task, dataset = self.task, self.trainer.train_dataset
        self._prompts = list(task.cfg.TEXT.SAMPLE.PROMPTS) or [
            task.encoding.tokenizer.decode(_opening_of(dataset[index], dataset.is_sequence))
            for index in range(min(len(dataset), 2))
        ]
        # If the tokenizer refuses a prompt, fail now and not in the middle of training.
        task.encoding.tokenizer.encode(self._prompts)

    def after_step(self) -> None:
        period = self.task.cfg.TEXT.SAMPLE.PERIOD
        if not (self.trainer.timeline.period(period) and self.every(period)):
            return
        # Every rank generates, because a sharded model needs all ranks. Generation runs eagerly,
        # because a compiled model would be compiled again for each length.
        with self.trainer.evaluating(), torch.compiler.set_stance("force_eager"):
            for index, prompt in enumerate(self._prompts):
                text = prompt + self.task.complete(prompt, seed=index)
                self.trainer.log(f"samples/{index}", text, "text")


def _opening_of(sample: Mapping[str, Any], is_packed: bool) -> list[int]:
    """A pair's prompt, or the first tokens of a window."""
    length = 8 if is_packed else int((sample["labels"] == IGNORE).sum()) + 1
    return list(sample["input_ids"][:length].tolist())
