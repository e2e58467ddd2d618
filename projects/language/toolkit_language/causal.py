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
from toolkit.utils import PredictionRequest, SampleRequest, UserError, comm, file_io, seeding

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

    The model is called with `input_ids` (N, L), and returns logits (N, L, V). A batch also has
    `labels` (N, L), which are already shifted, and `count`, the number of those that are scored.
    """

    sample_noun = "samples"

    def __init__(self, cfg: CfgNode, info: Mapping[str, Any]) -> None:
        super().__init__(cfg, info)
        self.model = self.build(MODEL_REGISTRY, cfg.MODEL)
        self._refuse_a_model_that_sees_ahead()

    def _refuse_a_model_that_sees_ahead(self) -> None:
        """An encoder such as BERT would read each label off its input, and seem to be perfect."""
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
        return read_corpus(cfg, sources, encoding, training=info is None)

    def build_sampler(self, dataset: Any) -> Any:
        if self.cfg.DATALOADER.SAMPLER.NAME.lower() == "grouped" and dataset.is_sequence:
            return self.build(SAMPLER_REGISTRY, "shuffle", dataset=dataset)  # All have one length.
        return super().build_sampler(dataset)

    # Training and evaluation

    def phases(self) -> list[Phase]:
        return [Phase("train", self.loss, count=lambda batch: batch["count"])]

    def loss(self, batch: Mapping[str, Any]) -> Tensor:
        logits = self.inference(batch).flatten(0, 1).float()
        return cross_entropy(logits, batch["labels"].flatten(), ignore_index=IGNORE)

    def inference(self, batch: Mapping[str, Any]) -> Tensor:
        return self.logits(batch["input_ids"])

    def default_evaluators(self) -> list[Any]:
        return [Perplexity()]

    def hooks(self) -> list[Any]:
        return [LogSamples(self)]

    # Generation

    @torch.no_grad()
    def complete(self, prompt: str, seed: int = 0, **drawing: Any) -> str:
        """The text that follows `prompt`. Call it in eval mode.

        Args:
            drawing: `max_tokens`, `temperature`, `top_k` and `top_p`, in place of `TEXT.SAMPLE`.
        """
        tokenizer, context = self.encoding.tokenizer, self.encoding.max_length
        opening = tokenizer.opening(tokenizer.encode([prompt])[0].tolist(), context)
        with seeding.isolated_rng(seed):
            how = Drawing.of(self.cfg, **drawing)
            new = continue_tokens(self.model, tokenizer, opening, context, how)
        # Decoded alone, the first new token might lose the space before it.
        return tokenizer.decode([*opening, *new])[len(tokenizer.decode(opening)) :]

    def write_samples(self, request: SampleRequest) -> None:
        """Print each prompt with its continuation, and write them too if there is an `--output`."""
        flags = ("max_tokens", "temperature", "top_k", "top_p")
        request.refuse_all_but("prompts", "count", *flags)
        prompts = request.prompts or self.cfg.TEXT.SAMPLE.PROMPTS or [""]
        drawing, own = {name: getattr(request, name) for name in flags}, []
        for index in comm.shard(request.count or len(prompts)):
            prompt, seed = prompts[index % len(prompts)], seeding.derive_seed(request.seed, index)
            own.append(prompt + self.complete(prompt, seed, **drawing))
        texts = [text for part in comm.all_gather(own) for text in part]
        if not comm.is_main_process():
            return
        whole = _BETWEEN_SAMPLES.join(texts) + "\n"
        # A model can write anything, and control characters would be commands to a terminal.
        sys.stdout.write("".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in whole))
        if request.output.suffix.lower() == ".txt":
            file_io.write_text(request.output, whole)
        elif not request.output_is_default:
            for index, text in enumerate(texts):
                file_io.write_text(request.output / f"{index:05d}.txt", text)

    def write_predictions(self, request: PredictionRequest) -> None:
        """Write the likeliest continuation of each prompt, chosen token by token."""
        request.refuse_all_but()
        prompts = texts_to_predict(self.cfg, request.inputs, "PROMPT_COLUMN")
        batches = request.batches(prompts, lambda prompt: self.complete(prompt, temperature=0))
        rows = (row for batch in batches for row in batch)
        request.write_rows(["prompt", "continuation"], rows, "".join)


class LogSamples(HookBase):
    """Logs how the model continues some prompts, with the same random numbers every time."""

    def __init__(self, task: CausalLanguageTask) -> None:
        self.task = task

    def before_train(self) -> None:
        task, dataset = self.task, self.trainer.train_dataset
        self._prompts = list(task.cfg.TEXT.SAMPLE.PROMPTS) or [
            task.encoding.tokenizer.decode(_opening_of(dataset[index], dataset.is_sequence))
            for index in range(min(len(dataset), 2))
        ]
        task.encoding.tokenizer.encode(
            self._prompts
        )  # It may refuse one, and had better do so now.

    def after_step(self) -> None:
        period = self.task.cfg.TEXT.SAMPLE.PERIOD
        if not (self.trainer.timeline.period(period) and self.every(period)):
            return
        # Every rank takes part, since a sharded model needs them all. Compiled code would be
        # compiled again for each length.
        with self.trainer.evaluating(), torch.compiler.set_stance("force_eager"):
            for index, prompt in enumerate(self._prompts):
                text = prompt + self.task.complete(prompt, seed=index)
                self.trainer.log(f"samples/{index}", text, "text")


def _opening_of(sample: Mapping[str, Any], is_packed: bool) -> list[int]:
    """A pair's prompt, or the first tokens of a window."""
    length = 8 if is_packed else int((sample["labels"] == IGNORE).sum()) + 1
    return list(sample["input_ids"][:length].tolist())
