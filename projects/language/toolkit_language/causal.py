"""Causal language modelling: each token predicts the next."""

import functools
import itertools
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from toolkit.config import CfgNode
from toolkit.data import SAMPLER_REGISTRY
from toolkit.engine import HookBase
from toolkit.modeling import MODEL_REGISTRY, evaluation_mode
from toolkit.tasks import TASK_REGISTRY, Phase, Shortcut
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
from toolkit.utils.tables import Table

from .data.columns import CONVERSATIONS, PROMPTS, joined, text_columns
from .data.corpus import IGNORE, NextTokens, PackedText, holds_documents
from .data.encoding import Encoding
from .data.examples import Examples
from .data.inputs import inputs_to_predict
from .data.records import Exchange, Turns, as_messages, read_exchanges
from .data.sources import Source
from .evaluators import Perplexity
from .generation import Drawing, continue_all
from .models import head, repository
from .task import TextTask, differ

logger = logging.getLogger(__name__)

_BETWEEN_SAMPLES = "\n" + "-" * 40 + "\n"


@TASK_REGISTRY.register(name="causal_lm")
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

    sample_noun = "samples"

    def __init__(self, cfg: CfgNode, info: Mapping[str, Any]) -> None:
        super().__init__(cfg, info)
        self.model = self.build(MODEL_REGISTRY, cfg.MODEL)
        self._refuse_a_model_that_sees_ahead()
        self._scored_only = head.ScoredOnly()
        self._chunks_logits = False
        # Under FSDP, the head's weight is whole only while the model runs.
        if self.shortcuts() and not cfg.DISTRIBUTED.FSDP:
            with evaluation_mode(self.model):
                token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
                self._chunks_logits = head.is_plain(self.model, lambda: self.logits(token))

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
        """Return the sources as packed text, or as examples if they have responses."""
        documents = [source for source in sources if holds_documents(cfg, source)]
        if not documents or cfg.TEXT.CHAT:
            return Examples(cfg, sources, encoding, cls.wants_chat(cfg, info))
        if len(documents) < len(sources):
            other = next(source for source in sources if source not in documents)
            raise UserError(
                f"{other.name} holds prompts and responses, but {documents[0].name} holds plain "
                "text. One dataset cannot mix the two: train on one after the other."
            )
        return PackedText(cfg, sources, encoding, whole_windows=info is None)

    @staticmethod
    def wants_chat(cfg: CfgNode, info: Mapping[str, Any] | None) -> bool:
        """Whether plain prompts go through the chat template, as the training data did."""
        return bool(cfg.TEXT.CHAT or (info or {}).get("chat"))

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: Any) -> dict[str, Any]:
        """Add `chat`, whether the data are conversations, and an `hf/` model's `generation`."""
        info = super().describe(cfg, dataset) | {"chat": dataset.is_chat}
        if "model_location" in info:
            info["generation"] = repository.load_generation_config(info["model_location"])
        return info

    def draw_batch(self, batch: Mapping[str, Any]) -> list[str]:
        """Return each text of a batch, with its scored tokens between ⟦ and ⟧."""
        texts, decode = [], functools.partial(self.encoding.tokenizer.decode, special=True)
        for inputs, labels in zip(
            batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True
        ):
            while labels[-1] == IGNORE:
                labels.pop()
            tokens = [*inputs[: len(labels)], labels[-1]]
            shown, done, count = "", 0, 0
            for is_scored, run in itertools.groupby([IGNORE, *labels], lambda each: each != IGNORE):
                # Decode from the start, because a tokenizer may drop a text's first space.
                count += len(list(run))
                text = decode(tokens[:count])
                shown += f"⟦{text[done:]}⟧" if is_scored else text[done:]
                done = len(text)
            texts.append(_printable(shown))
        return texts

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

    def shortcuts(self) -> list[Shortcut]:
        """Offer the head on scored tokens only, and a fused GELU, if the vocabulary is large."""
        has_head = getattr(self.model, "get_output_embeddings", lambda: None)() is not None
        is_large = self.info["vocab_size"] >= head.MIN_VOCABULARY
        # Hooks on the head would make a compiled model compile again at every step.
        if not (has_head and is_large) or self.cfg.MODEL.COMPILE:
            return []
        fused = head.FusedGelu(self.model)
        return [self._scored_only, fused] if fused.layers else [self._scored_only]

    def loss(self, batch: Mapping[str, Any]) -> Tensor:
        """Return the mean cross-entropy over the batch's scored tokens, in nats."""
        labels, scored = batch["labels"].flatten(), batch["scored"]
        if not self._scored_only.is_on:
            logits = self.inference(batch).flatten(0, 1).float()
            return cross_entropy(logits, labels, ignore_index=IGNORE)
        if self._chunks_logits:
            return head.mean_loss(self.model, lambda: self.inference(batch), scored, labels[scored])
        return cross_entropy(self.scored_logits(batch, self.model).float(), labels[scored])

    def scored_logits(self, batch: Mapping[str, Any], model: nn.Module) -> Tensor:
        """Return the logits (T, V) that `model` gives for the batch's T scored tokens."""
        forward = functools.partial(self.logits, batch["input_ids"], model)
        if self._scored_only.is_on:
            return head.scored_logits(model, forward, batch["scored"])
        return forward().flatten(0, 1)[batch["scored"]]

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

    def end_tokens(self) -> list[int]:
        """Return the tokens at which generation stops."""
        published = self.info.get("generation", {}).get("eos_token_id")
        ends = published if isinstance(published, list) else [published]
        ends = [*ends, self.encoding.tokenizer.end]
        if self.info.get("chat"):
            ends.append(self.encoding.template.end)
        return [token for token in dict.fromkeys(ends) if token is not None]

    def complete(self, prompt: Turns, seed: int = 0, tools: Any = None, **drawing: Any) -> str:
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
        tokens, is_joined = self._tokens_of(prompt, tools)
        text = self.complete_tokens(tokens, seed, **drawing)
        return text.removeprefix(" ") if is_joined else text

    def _tokens_of(self, prompt: Turns, tools: Any) -> tuple[list[int], bool]:
        """Return a prompt's tokens, and whether its last space is left for the model to write."""
        tokenizer = self.encoding.tokenizer
        if self.info.get("chat") or not isinstance(prompt, str):
            text = self.encoding.template.prompt(as_messages(prompt, "user"), tools)
            return tokenizer.encode([text])[0].tolist(), False
        # In training, a prompt's last space was part of the response's first token. So the model
        # is left to write that token, if the tokenizer joins spaces to words.
        word = prompt.strip()[:1]
        tokens, longer = (each.tolist() for each in tokenizer.encode([prompt, prompt + word]))
        is_joined = prompt.endswith(" ") and longer[: len(tokens)] != tokens
        if is_joined:
            tokens = tokenizer.encode([prompt[:-1]])[0].tolist()
        return tokenizer.missing_prefix(tokens) + tokens, is_joined

    def complete_tokens(self, tokens: list[int], seed: int = 0, **drawing: Any) -> str:
        """Like `complete`, for a prompt that is already tokenized."""
        with seeding.isolated_rng(seed):
            return self._complete_all([tokens], Drawing.of(self.cfg, **drawing))[0]

    @torch.no_grad()
    def _complete_all(self, prompts: list[list[int]], drawing: Drawing) -> list[str]:
        tokenizer, context = self.encoding.tokenizer, self.encoding.max_length
        kept, decode = len(tokenizer.prefix), tokenizer.decode
        openings = [p[:kept] + p[kept:][kept - context :] or [tokenizer.start] for p in prompts]
        endings = continue_all(self.model, self.end_tokens(), openings, context, drawing)
        # Decode the prompt too, because some tokenizers drop the space before a text's first token.
        pairs = zip(openings, endings, strict=True)
        return [decode(opening + new)[len(decode(opening)) :] for opening, new in pairs]

    def with_continuation(self, prompt: str, seed: int, **drawing: Any) -> str:
        """Return `prompt` followed by `complete(prompt)`. An answer starts on a new line."""
        gap = "\n" if self.info.get("chat") else ""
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
        flags = ("max_tokens", "temperature", "top_k", "top_p")
        prompts = request.prompts or self.cfg.TEXT.SAMPLE.PROMPTS or [""]
        drawing, own = {name: getattr(request, name) for name in flags}, []
        for index in comm.shard(request.count or len(prompts)):
            prompt, seed = prompts[index % len(prompts)], seeding.derive_seed(request.seed, index)
            own.append(self.with_continuation(prompt, seed, **drawing))
        texts = [text for part in comm.all_gather(own) for text in part]
        if not comm.is_main_process():
            return
        whole = _BETWEEN_SAMPLES.join(texts) + "\n"
        sys.stdout.write(_printable(whole))
        if request.output.suffix.lower() == ".txt":
            file_io.write_text(request.output, whole)
        elif not request.output_is_default:
            for index, text in enumerate(texts):
                file_io.write_text(request.output / f"{index:05d}.txt", text)

    def write_predictions(self, request: PredictionRequest) -> None:
        """Write the greedy continuation of each prompt, for `toolkit predict`."""
        request.refuse_all_but()
        inputs = inputs_to_predict(request.inputs, self._prompts_in)
        exchanges = [Exchange(each, []) if isinstance(each, str) else each for each in inputs]
        greedy = Drawing.of(self.cfg, temperature=0)

        def rows() -> Iterator[tuple[str, str]]:
            for batch in request.batches(exchanges, lambda e: self._tokens_of(e.prompt, e.tools)):
                texts = self._complete_all([tokens for _, (tokens, _) in batch], greedy)
                for (exchange, (_, is_joined)), text in zip(batch, texts, strict=True):
                    asked = as_messages(exchange.prompt, "user")[-1]["content"]
                    yield asked, text.removeprefix(" ") if is_joined else text

        gap = " → " if self.info.get("chat") else ""
        request.write_rows(["prompt", "continuation"], rows(), gap.join)

    def _prompts_in(self, table: Table) -> Iterator[Exchange]:
        """Yield each record's prompt. A conversation is answered again from its last question."""
        keys = self.cfg.TEXT
        if not table.find(*keys.PROMPT_COLUMN or (*PROMPTS, *CONVERSATIONS)):
            columns = text_columns(self.cfg, table, ())
            for line, record in table.rows(columns):
                yield Exchange(joined(table, line, record, columns), [])
            return
        for _, exchange in read_exchanges(self.cfg, table, 0):
            if exchange.responses:
                prompt, (messages,) = exchange.as_conversation()
                is_answered = messages[-1]["role"] == "assistant"
                asked = prompt + (messages[:-1] if is_answered else messages)
                exchange = exchange._replace(prompt=asked)
            yield exchange


class LogSamples(HookBase):
    """Logs the first example, and the model's continuations of a few prompts with fixed seeds."""

    def __init__(self, task: CausalLanguageTask) -> None:
        self.task = task

    def before_train(self) -> None:
        task = self.task
        dataset: Any = self.trainer.train_dataset
        # If the tokenizer refuses a prompt, fail now and not in the middle of training.
        task.encoding.tokenizer.encode(task.cfg.TEXT.SAMPLE.PROMPTS)
        batch = dataset.collate([dataset[index] for index in range(min(len(dataset), 2))])
        if not dataset.is_sequence:
            text = task.draw_batch(batch)[0]
            logger.info("The first example, with its scored tokens between ⟦ and ⟧:\n%s", text)
        lengths = (batch["labels"] != IGNORE).long().argmax(1) + (8 if dataset.is_sequence else 1)
        rows = zip(batch["input_ids"][:2].tolist(), lengths.tolist(), strict=False)
        self._openings = [tokens[:length] for tokens, length in rows]

    def after_step(self) -> None:
        task, keys = self.task, self.task.cfg.TEXT.SAMPLE
        if not (self.trainer.timeline.period(keys.PERIOD) and self.every(keys.PERIOD)):
            return
        # Every rank generates, because a sharded model needs all ranks. Generation runs eagerly,
        # because a compiled model would be compiled again for each length.
        with self.trainer.evaluating(), torch.compiler.set_stance("force_eager"):
            texts = [task.with_continuation(text, seed) for seed, text in enumerate(keys.PROMPTS)]
            texts = texts or [
                task.encoding.tokenizer.decode(tokens) + task.complete_tokens(tokens, seed)
                for seed, tokens in enumerate(self._openings)
            ]
        for index, text in enumerate(texts):
            self.trainer.log(f"samples/{index}", text, "text")


def _printable(text: str) -> str:
    """Replace control characters, which a terminal would treat as commands."""
    return "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text)
