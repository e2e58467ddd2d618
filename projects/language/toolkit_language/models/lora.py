"""LoRA (Hu et al., 2021, arXiv:2106.09685) through peft, with checkpoints that omit the base."""

import functools
from collections.abc import Collection, MutableMapping, Sequence
from typing import Any

from torch import nn

from toolkit.config import CfgNode
from toolkit.utils import UserError, did_you_mean, digest, require


def add_adapters(
    model: Any, settings: CfgNode, info: MutableMapping[str, Any], new: Collection[str]
) -> Any:
    """Return `model` with LoRA adapters. Its state dict holds only the weights that train.

    Args:
        settings: The `LORA` keys.
        info: The task's `info`. The adapters' scale and a digest of the base weights are stored in
            it on the first call, and read from it on later calls.
        new: The names of weights that did not come from the published model. They are trained in
            full, as a classifier's head is.

    Raises:
        UserError: If the base weights differ from those recorded in `info`.
    """
    peft = require("peft", extra="language")
    body = set(model.base_model.parameters())
    named = dict(model.named_parameters())
    trained = {
        p for name, p in named.items() if name in new or ("classes" in info and p not in body)
    }
    found = digest(*(named[name] for name in sorted(named) if named[name] not in trained))
    if info.setdefault("base_digest", found) != found:
        raise UserError(
            f"The adapters were trained on other weights than {info['model_location']} has now. "
            "Restore the model that the run started from."
        )
    layers = _layers_to_adapt(model, body - trained, settings.TARGETS)
    is_transposed = not isinstance(model.get_submodule(layers[0]), nn.Linear)
    alpha = 2 * settings.RANK if settings.ALPHA == "auto" else settings.ALPHA
    config = peft.LoraConfig(
        r=settings.RANK,
        lora_alpha=info.setdefault("lora_alpha", alpha),
        lora_dropout=settings.DROPOUT,
        target_modules=layers,
        fan_in_fan_out=is_transposed,
        trainable_token_indices=_tokens_to_train(model, info["tokenizer"].get("added")),
    )
    adapted = peft.get_peft_model(model, config)
    for parameter in trained:
        parameter.requires_grad_(True)
    every = adapted.named_parameters(remove_duplicate=False)
    base = {name for name, parameter in every if not parameter.requires_grad}
    adapted.register_state_dict_post_hook(functools.partial(_leave_out, base))
    return adapted


def _tokens_to_train(model: Any, tokens: list[int] | None) -> Any:
    """The rows of the embedding tables that train, in the form that peft takes."""
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    if not tokens or outputs is None or outputs.weight is inputs.weight:
        return tokens or None
    return {name: tokens for name, layer in model.named_modules() if layer in (inputs, outputs)}


def _layers_to_adapt(
    model: nn.Module, frozen: Collection[nn.Parameter], targets: Sequence[str]
) -> list[str]:
    # GPT-2's linear layers are of a class called Conv1D. An output layer may share the embeddings.
    output = model.get_output_embeddings()  # type: ignore[operator]
    linear = [
        name
        for name, module in model.named_modules()
        if (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")
        and module.weight in frozen
        and module is not output
    ]
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in linear):
            hint = did_you_mean(target, {name.rpartition(".")[2] for name in linear})
            raise UserError(f"LORA.TARGETS: no linear layer is called {target!r}. {hint}".rstrip())
    endings = tuple(f".{target}" for target in targets)
    return [name for name in linear if not endings or f".{name}".endswith(endings)]


def _leave_out(
    names: Collection[str], module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any
) -> None:
    for name in names:
        state.pop(prefix + name, None)
