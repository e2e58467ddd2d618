"""`MODEL.NAME hf/<hub name or folder>`: a classifier or a causal model of transformers."""

import os
from typing import Any, Literal

import torch
from torch import Tensor, nn

from toolkit.checkpoint import load_weights
from toolkit.config import CfgNode, Share
from toolkit.modeling import MODEL_REGISTRY, hub, pretrained_weights_wanted
from toolkit.utils import Info, Settings, comm, did_you_mean

from . import repository
from .lora import add_adapters

# Attributes in which transformers records how a model was loaded. `toolkit check` skips them.
_NOTES_ON_LOADING = (
    "config",
    "name_or_path",
    "generation_config",
    "_use_kernels",
    "_kernels_mode",
    "_weight_conversions",
)
_BERT_LAYOUT = ("bert", "roberta", "xlm-roberta", "camembert", "electra")


def transformers_model(
    name: str,
    /,
    cfg: CfgNode,
    info: Info | None = None,
    pretrained: bool = True,
    dropout: Share | None = None,
    dtype: Literal["float32", "bfloat16"] = "float32",
    options: Settings | None = None,
) -> nn.Module:
    """Builds a transformers model from its hub name or folder, for the text tasks.

    Args:
        name: The part of `MODEL.NAME` after `hf/`.
        cfg: The run's config, from which the `LORA` keys are read.
        info: The task's `info`, which the task supplies. It holds the model's architecture, and the
            classes if the model needs a classification head.
        pretrained: Whether to start from the published weights, or else from random ones.
        dropout: If given, this replaces every dropout rate in the model's config.
        dtype: The type of the weights. bfloat16 halves the memory of LoRA's frozen base.
        options: Changes to the model's config, such as `num_hidden_layers`.

    Returns:
        A sequence classifier or a causal language model, with adapters if `LORA.RANK` is set.

    Raises:
        ValueError: If the task is not a text task, if LoRA is used without pretrained weights, if
            `options` is invalid, or if the tokenizer has more tokens than the model.
        UserError: If the model cannot be loaded.
    """
    if info is None or "model_config" not in info:
        raise ValueError("it needs the TASK text_classification or causal_lm, and their weights")
    has_adapters = cfg.LORA.RANK > 0
    if has_adapters and not pretrained:
        raise ValueError("LORA.RANK needs pretrained weights to adapt")
    kind = auto_class(info)
    location = info["model_location"]
    is_classifier = "classes" in info
    config = _config(info, dropout, options or {})
    precision = getattr(torch, dtype)
    is_wanted = pretrained and pretrained_weights_wanted()
    # from_pretrained would load the whole model on every rank, whereas load_weights reads only each
    # rank's shard.
    is_sharded = is_wanted and cfg.DISTRIBUTED.FSDP and comm.get_world_size() > 1
    is_changed = has_adapters or "added" in info["tokenizer"]
    streamed = is_sharded and not is_changed and repository.weights_folder(location)
    # A LoRA checkpoint does not hold the base weights, so load them even if a checkpoint follows.
    if has_adapters or (is_wanted and not streamed):
        # The folder may have moved with the run.
        if os.path.isabs(location) and not os.path.isdir(location):
            location = repository.location(f"{repository.PREFIX}/{name}")
        body = repository.library().MODEL_MAPPING[type(config)]
        prefix = (body[0] if isinstance(body, tuple) else body).base_model_prefix

        def is_of_head(name: str) -> bool:
            return is_classifier and (not name.startswith(f"{prefix}.") or "pooler" in name)

        model, new = hub.load_model(
            kind, location, is_of_head, config=config, dtype=precision, ignore_mismatched_sizes=True
        )
    else:
        with hub.quiet():
            model = kind.from_config(config, dtype=precision)
        if streamed:
            load_weights(model, streamed, allow_new_head=is_classifier)
    _add_embeddings(model, info)
    _make_alike_however_built(model)
    if is_classifier:
        _finish_only_the_first_token(model)
    if has_adapters:
        model = add_adapters(model, cfg.LORA, info, new)
    return model.train()


MODEL_REGISTRY.register_family(repository.PREFIX, transformers_model)


def _config(info: Info, dropout: float | None, options: Settings) -> Any:
    settings = dict(info["model_config"])
    for key in options:
        if key not in settings:
            hint = did_you_mean(key, settings)
            raise ValueError(f"options: the model's config has no {key!r}. {hint}".rstrip())
    if dropout is not None:
        rates = (key for key in settings if "dropout" in key or key.endswith("pdrop"))
        settings |= {key: float(dropout) for key in rates if type(settings[key]) in (int, float)}
    classes = info.get("classes")
    if classes:
        settings |= {
            "id2label": dict(enumerate(classes)),
            "label2id": {name: number for number, name in enumerate(classes)},
            "problem_type": "single_label_classification",
            # A decoder classifies by the last token that is not padding.
            "pad_token_id": info["pad_token"],
        }
    config = hub.build_config(repository.library(), settings | options)
    size = info["tokenizer"].get("base_size", info["vocab_size"])
    rows = getattr(config, "vocab_size", None) or size
    if rows < size:
        raise ValueError(
            f"it knows {rows} tokens, but the tokenizer has {size}. Give it the "
            "tokenizer that it was trained with"
        )
    return config


def auto_class(info: Info) -> Any:
    if "classes" in info:
        return repository.library().AutoModelForSequenceClassification
    return repository.library().AutoModelForCausalLM


@torch.no_grad()
def _add_embeddings(model: Any, info: Info) -> None:
    """Give each new token the mean of the old embeddings, which disturbs the model little.

    Nothing random is used, so that a LoRA checkpoint finds the same base when it is loaded.
    """
    size = info["vocab_size"]
    known = info["tokenizer"].get("base_size", size)
    if known == size:
        return
    if size > model.get_input_embeddings().num_embeddings:
        with hub.quiet():
            model.resize_token_embeddings(size, mean_resizing=False)
    for layer in filter(None, [model.get_input_embeddings(), model.get_output_embeddings()]):
        for table in layer.parameters():
            table[known:size] = table[:known].mean(0, dtype=torch.float64)


def _make_alike_however_built(model: Any) -> None:
    """Remove the differences between `from_pretrained` (new runs) and `from_config` (resumed)."""
    if model.can_generate():
        model.generation_config = repository.library().GenerationConfig.from_model_config(
            model.config
        )
    for module in model.modules():
        if hasattr(module, "config"):
            module.transient_state = _NOTES_ON_LOADING


def _finish_only_the_first_token(model: Any) -> None:
    """Drop all tokens but the first after the last layer's attention, in BERT-like models.

    The head reads only the first token, so the logits and gradients do not change. In a model of
    six layers, this saves an eighth of the arithmetic.
    """
    if getattr(model.config, "chunk_size_feed_forward", 0):
        return
    if model.config.model_type in _BERT_LAYOUT:
        after_attention = model.base_model.encoder.layer[-1].attention.output
    elif model.config.model_type == "distilbert":
        after_attention = model.base_model.transformer.layer[-1].sa_layer_norm
    else:
        return
    after_attention.register_forward_pre_hook(_first_tokens)


def _first_tokens(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(states[:, :1] for states in inputs)
