"""Causal language modelling: each token predicts the next."""

import os
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from toolkit.config import CfgNode
from toolkit.data import SAMPLER_REGISTRY
from toolkit.engine import HookBase
from toolkit.evaluation import EvaluatorSpecs
from toolkit.modeling import MODEL_REGISTRY, evaluation_mode
from toolkit.tasks import TASK_REGISTRY, Phase, Shortcut
from toolkit.utils import (
    ArgumentParser,
    Info,
    PredictionRequest,
    SampleRequest,
    UserError,
    comm,
    file_io,
    logger,
    number,
    seeding,
)
from toolkit.utils.tables import Table

from .data.columns import CONVERSATIONS, PROMPTS
from .data.corpus import IGNORE, Batch, NextTokens
from .data.examples import documents_or_examples
from .data.records import Turns, as_messages, read_exchanges
from .evaluators import Perplexity
from .generation import Generator
from .models import head, repository
from .task import TextTask, Tokenize, differ

_DRAWING_KEYS = ("max_tokens", "temperature", "top_k")
_BETWEEN_SAMPLES = "\n" + "-" * 40 + "\n"


class Prompt(NamedTuple):
    """A prompt's tokens, and the space at its end if that is left for the model to write."""

    tokens: list[int]
    withheld: str = ""


@TASK_REGISTRY.register("causal_lm")
class CausalLanguageTask(TextTask):
    """Trains `MODEL` to predict the next token, on packed text, responses or conversations.

    The model is called with `input_ids` (N, L) and returns logits (N, L, V), for N texts of L
    tokens and a vocabulary of V. A batch also has `labels` (N, L), which hold the next token at
    each position or -100 where nothing is scored; `scored`, the indices of the scored labels among
    all N × L; and `count`, their number.

    Args:
        cfg: The run's config.
        info: Facts about the training data, including the tokenizer, as `describe` returns them.

    Raises:
        UserError: If the model's output for a token depends on later tokens, or if `info` does not
            come from a text task.
    """

    tokenized: Tokenize = staticmethod(documents_or_examples)

    def __init__(self, cfg: CfgNode, info: Info) -> None:
        super().__init__(cfg, info)
        self.model = self.build(MODEL_REGISTRY, cfg.MODEL)
        self.is_chat = info.get("chat", False)
        self._scored_only = head.ScoredOnly()
        size = self.tokenizer.size
        if size >= head.MIN_VOCABULARY:
            # oneDNN would keep about 9 MB for each length of batch, in blocks that fragment the
            # heap. It reads these limits when it is first used. They hold the products of one step.
            os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
            os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
        texts = (torch.tensor([[0, 1, 2, 3], [0, 1, 4, 5]], device=self.device) + size // 2) % size
        with evaluation_mode(self.model):
            logits = self.logits(texts)
            # Under FSDP, the head's weight is whole only while the model runs.
            may_chunk = self.shortcuts() and not cfg.DISTRIBUTED.FSDP
            self._chunks_logits = may_chunk and head.is_plain(
                self.model, lambda: self.logits(texts)
            )
        # An encoder such as BERT can see each label in its input, so it would seem perfect.
        if differ(logits[0, :2], logits[1, :2]):
            raise UserError(
                f"MODEL.NAME {cfg.MODEL.NAME} is not causal: its output for a token depends "
                "on later tokens. Use a decoder, such as gpt or hf/distilbert/distilgpt2."
            )

    # Data

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: NextTokens) -> Info:  # type: ignore[override]
        """Add `chat`, whether the data are conversations, and an `hf/` model's `generation`."""
        info = super().describe(cfg, dataset)
        info["chat"] = dataset.is_chat
        if "model_location" in info:
            info["generation"] = repository.load_generation_config(info["model_location"])
        return info

    def draw_batch(self, batch: Batch) -> list[str]:
        """Return each text of a batch, with its scored tokens between ⟦ and ⟧."""
        texts = []
        for inputs, labels in zip(
            batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True
        ):
            while labels[-1] == IGNORE:
                labels.pop()
            tokens = [*inputs[: len(labels)], labels[-1]]
            shown = ""
            done = 0
            count = 0
            for is_scored, run in groupby(each != IGNORE for each in [IGNORE, *labels]):
                # Decode from the start, because a tokenizer may drop a text's first space.
                count += len(list(run))
                text = self.tokenizer.decode(tokens[:count], special=True)
                shown += f"⟦{text[done:]}⟧" if is_scored else text[done:]
                done = len(text)
            texts.append(_printable(shown))
        return texts

    def build_sampler(self, dataset: NextTokens) -> Any:  # type: ignore[override]
        """Return the configured sampler. Packed text is shuffled in place of being `grouped`."""
        if self.cfg.DATALOADER.SAMPLER.NAME.lower() == "grouped" and dataset.is_packed:
            # Packed windows all have the same length, so there is nothing to group by.
            return self.build(SAMPLER_REGISTRY, "shuffle", dataset=dataset)
        return super().build_sampler(dataset)

    # Training and evaluation

    def phases(self) -> list[Phase]:
        """Return one phase, whose loss is averaged over scored tokens and not over samples."""
        return [Phase("train", self.loss, count=lambda batch: batch["count"])]

    def shortcuts(self) -> list[Shortcut]:
        """Offer the head on scored tokens only, and a fused GELU, if the vocabulary is large."""
        # Hooks on the head would make a compiled model compile again at every step.
        is_wanted = self.tokenizer.size >= head.MIN_VOCABULARY and not self.cfg.MODEL.COMPILE
        if not (is_wanted and head.of(self.model)):
            return []
        fused = head.FusedGelu(self.model)
        return [self._scored_only, fused] if fused.layers else [self._scored_only]

    def loss(self, batch: Batch) -> Tensor:
        """Return the mean cross-entropy over the batch's scored tokens, in nats."""
        labels = batch["labels"].flatten()
        scored = batch["scored"]
        if not self._scored_only.is_on:
            return cross_entropy(self.inference(batch).flatten(0, 1).float(), labels)
        if self._chunks_logits:
            return head.mean_loss(self.model, lambda: self.inference(batch), scored, labels[scored])
        return cross_entropy(self.scored_logits(batch, self.model), labels[scored])

    def scored_logits(self, batch: Batch, model: nn.Module) -> Tensor:
        """Return the logits (T, V) that `model` gives for the T scored tokens, in float32."""
        inputs = batch["input_ids"]
        scored = batch["scored"]
        if not self._scored_only.is_on:
            return self.logits(inputs, model).flatten(0, 1)[scored].float()

        def select(module: nn.Module, features: tuple[Tensor]) -> Tensor:
            return features[0].flatten(0, 1)[None, scored]

        with head.of(model).register_forward_pre_hook(select):
            return self.logits(inputs, model)[0].float()

    def inference(self, batch: Batch) -> Tensor:
        """Return the logits (N, L, V) of the token that follows each position."""
        return self.batch_logits(batch)

    def default_evaluators(self) -> EvaluatorSpecs:
        """Return the evaluator that reports `loss` and `perplexity`."""
        return [Perplexity()]

    def hooks(self) -> list[HookBase]:
        """Return the hook that logs sample continuations every `TEXT.SAMPLE.PERIOD`."""
        return [LogSamples(self)]

    # Generation

    def end_tokens(self) -> list[int]:
        """Return the tokens at which generation stops."""
        published = self.info.get("generation", {}).get("eos_token_id")
        ends = [*published] if isinstance(published, list) else [published]
        ends.append(self.tokenizer.end)
        if self.is_chat:
            ends.append(self.encoding.template.end)
        return [token for token in dict.fromkeys(ends) if token is not None]

    def complete(
        self, prompt: Turns, seed: int = 0, tools: object = None, **drawing: object
    ) -> str:
        """Generate a continuation of `prompt`, or an answer to it. The task must be in eval mode.

        Args:
            prompt: A text, or a list of messages. A model that was trained on conversations gets a
                text as the user's message. If it is longer than the context, only its end is used.
            seed: The seed for sampling. The global random generators are left unchanged.
            tools: The descriptions of the tools that a chat model may call.
            **drawing: Any of `max_tokens`, `temperature`, `top_k` and `top_p`. They override the
                `TEXT.SAMPLE` keys.

        Returns:
            The generated text, without the prompt.

        Raises:
            UserError: If the tokenizer is `characters` and the prompt has a character that the
                training text lacked.
        """
        return self.continue_all([self.prompt_of(prompt, tools)], seed, **drawing)[0]

    def prompt_of(self, prompt: Turns, tools: object = None) -> Prompt:
        """Tokenize a prompt as it would be in training."""
        tokenizer = self.tokenizer
        if self.is_chat or not isinstance(prompt, str):
            text = self.encoding.template.prompt(as_messages(prompt, "user"), tools)
            return Prompt(tokenizer.encode([text])[0].tolist())
        # In training, a prompt's last space was part of the response's first token. So the model
        # is left to write that token, if the tokenizer joins spaces to words.
        tokens, longer, bare = tokenizer.encode([prompt, prompt + prompt.strip()[:1], prompt[:-1]])
        if prompt.endswith(" ") and longer[: len(tokens)].tolist() != tokens.tolist():
            return Prompt(tokenizer.missing_prefix(bare) + bare.tolist(), " ")
        return Prompt(tokenizer.missing_prefix(tokens) + tokens.tolist())

    def continue_all(
        self, prompts: Sequence[Prompt], seed: int = 0, **drawing: object
    ) -> list[str]:
        """Like `complete`, for several results of `prompt_of`."""
        context = self.encoding.max_length
        decode = self.tokenizer.decode
        settings = {name: self.cfg.TEXT.SAMPLE[name.upper()] for name in _DRAWING_KEYS}
        settings |= {name: value for name, value in drawing.items() if value is not None}
        generator = Generator(self.model, self.end_tokens(), context, **settings)
        kept = len(self.tokenizer.prefix)
        start = self.tokenizer.start
        openings = [ids[:kept] + ids[kept:][kept - context :] or [start] for ids, _ in prompts]
        with seeding.isolated_rng(seed):
            endings = generator.continue_all(openings)
        # Decode the prompt too, because some tokenizers drop the space before a text's first token.
        return [
            decode(opening + new)[len(decode(opening)) :].removeprefix(prompt.withheld)
            for prompt, opening, new in zip(prompts, openings, endings, strict=True)
        ]

    def with_continuation(self, prompt: str, seed: int, **drawing: object) -> str:
        """Return `prompt` followed by `complete(prompt)`. An answer starts on a new line."""
        gap = "\n" if self.is_chat else ""
        return prompt + gap + self.complete(prompt, seed, **drawing)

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
        prompts = request.prompts or self.cfg.TEXT.SAMPLE.PROMPTS or [""]
        drawing = {name: getattr(request, name) for name in (*_DRAWING_KEYS, "top_p")}
        own = []
        for index in comm.shard(request.count or len(prompts)):
            prompt = prompts[index % len(prompts)]
            seed = seeding.derive_seed(request.seed, index)
            own.append(self.with_continuation(prompt, seed, **drawing))
        texts = comm.all_gather_items(own)
        if not comm.is_main_process():
            return
        whole = _BETWEEN_SAMPLES.join(texts) + "\n"
        print(_printable(whole), end="")
        if request.output.suffix.lower() == ".txt":
            file_io.write_text(request.output, whole)
        elif not request.output_is_default:
            for index, text in enumerate(texts):
                file_io.write_text(request.output / f"{index:05d}.txt", text)

    def write_predictions(self, request: PredictionRequest) -> None:
        """Write the greedy continuation of each prompt, for `toolkit predict`."""
        request.refuse_all_but()

        def load(given: str | tuple[Turns, object]) -> tuple[str, Prompt]:
            prompt, tools = (given, None) if isinstance(given, str) else given
            return as_messages(prompt, "user")[-1]["content"], self.prompt_of(prompt, tools)

        def rows() -> Iterator[tuple[str, str]]:
            for batch in request.batches(self.inputs_of(request, self._prompts_in), load):
                asked, prompts = zip(*(loaded for _, loaded in batch), strict=True)
                yield from zip(asked, self.continue_all(prompts, temperature=0), strict=True)

        gap = " → " if self.is_chat else ""
        request.write_rows(["prompt", "continuation"], rows(), gap.join)

    def _prompts_in(self, table: Table) -> Iterator[Any]:
        """Yield each record's text, or its prompt with its tools."""
        if not table.find(*self.cfg.TEXT.PROMPT_COLUMN or (*PROMPTS, *CONVERSATIONS)):
            yield from self.texts_in(table)
            return
        for _, (prompt, _, tools) in read_exchanges(self.cfg, table, 0):
            yield prompt, tools


class LogSamples(HookBase):
    """Logs the first example, and the model's continuations of a few prompts with fixed seeds."""

    def __init__(self, task: CausalLanguageTask) -> None:
        self.task = task

    def before_train(self) -> None:
        task = self.task
        dataset: Any = self.trainer.train_dataset
        # If the tokenizer refuses a prompt, fail now and not in the middle of training.
        task.tokenizer.encode(task.cfg.TEXT.SAMPLE.PROMPTS)
        batch = dataset.collate([dataset[index] for index in range(min(len(dataset), 2))])
        if not dataset.is_packed:
            text = task.draw_batch(batch)[0]
            logger.info(f"The first example, with its scored tokens between ⟦ and ⟧:\n{text}")
        lengths = (batch["labels"] != IGNORE).long().argmax(1) + (8 if dataset.is_packed else 1)
        rows = zip(batch["input_ids"][:2].tolist(), lengths, strict=False)
        self._openings = [tokens[:length] for tokens, length in rows]

    def after_step(self) -> None:
        task = self.task
        keys = task.cfg.TEXT.SAMPLE
        if not (self.trainer.timeline.period(keys.PERIOD) and self.every(keys.PERIOD)):
            return
        # Every rank generates, because a sharded model needs all ranks. Generation runs eagerly,
        # because a compiled model would be compiled again for each length.
        with self.trainer.evaluating(), torch.compiler.set_stance("force_eager"):
            texts = [task.with_continuation(text, seed) for seed, text in enumerate(keys.PROMPTS)]
            texts = texts or [
                task.tokenizer.decode(opening) + task.continue_all([Prompt(opening)], seed)[0]
                for seed, opening in enumerate(self._openings)
            ]
        for index, text in enumerate(texts):
            self.trainer.log(f"samples/{index}", text, "text")


def _printable(text: str) -> str:
    """Replace control characters, which a terminal would treat as commands."""
    return "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text)
