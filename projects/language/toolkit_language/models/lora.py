"""LoRA (Hu et al., 2021, arXiv:2106.09685) through peft, with checkpoints that omit the base."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from torch import nn

from toolkit.config import CfgNode
from toolkit.utils import Info, State, UserError, did_you_mean, digest, require


def add_adapters(model: Any, settings: CfgNode, info: Info, new: Collection[str]) -> Any:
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
    inputs = model.get_input_embeddings()
    outputs = model.get_output_embeddings()
    # GPT-2's linear layers are of a class called Conv1D. An output layer may share the embeddings.
    frozen = body - trained
    linear = [
        name
        for name, module in model.named_modules()
        if (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")
        and module.weight in frozen
        and module is not outputs
    ]
    layers = _named_by(settings.TARGETS, linear) or linear
    # These rows of the embedding tables train. peft finds an output layer only if it is tied.
    tokens = info["tokenizer"].get("added") or None
    if tokens and outputs is not None and outputs.weight is not inputs.weight:
        tokens = {name: tokens for name, each in model.named_modules() if each in (inputs, outputs)}
    alpha = 2 * settings.RANK if settings.ALPHA == "auto" else settings.ALPHA
    config = peft.LoraConfig(
        r=settings.RANK,
        lora_alpha=info.setdefault("lora_alpha", alpha),
        lora_dropout=settings.DROPOUT,
        target_modules=layers,
        fan_in_fan_out=not isinstance(model.get_submodule(layers[0]), nn.Linear),
        trainable_token_indices=tokens,
    )
    adapted = peft.get_peft_model(model, config)
    for parameter in trained:
        parameter.requires_grad_()
    every = adapted.named_parameters(remove_duplicate=False)
    base = {name for name, parameter in every if not parameter.requires_grad}
    adapted.register_state_dict_post_hook(partial(_leave_out, base))
    return adapted


def _named_by(targets: Sequence[str], layers: list[str]) -> list[str]:
    """Return the layers whose names end in one of `targets`."""
    found = []
    for target in targets:
        matches = [name for name in layers if f".{name}".endswith(f".{target}")]
        if not matches:
            hint = did_you_mean(target, {name.rpartition(".")[2] for name in layers})
            raise UserError(f"LORA.TARGETS: no linear layer is called {target!r}. {hint}".rstrip())
        found += matches
    return found


def _leave_out(
    names: Collection[str], module: nn.Module, state: State, prefix: str, metadata: object
) -> None:
    for name in names:
        state.pop(prefix + name, None)
