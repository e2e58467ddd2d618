"""Loading the models of transformers and diffusers, by hub name or folder.

No code that is stored with a model is run. The caller imports the library, with `require`, and
passes one of its classes.
"""

import json
import os
from collections.abc import Callable
from typing import Any

from toolkit.utils import Settings, StrPath, UserError
from toolkit.utils.output import quiet

__all__ = ["build_config", "load", "load_model", "quiet"]

# The entries of a config with which transformers would fetch and run code.
_CODE_ENTRIES = ("auto_map", "custom_pipelines", "quantization_config")


def load(loader: Any, name: StrPath, **options: Any) -> Any:
    """Call `loader.from_pretrained`, for a config, a tokenizer or a processor.

    Args:
        loader: A class of transformers or diffusers, such as `AutoConfig`.
        name: A name on the hub, or a folder that `save_pretrained` wrote.
        **options: Further arguments of `from_pretrained`.

    Returns:
        What `from_pretrained` returns.

    Raises:
        UserError: If the files cannot be found, downloaded or read.
    """
    name = os.path.expanduser(name)
    is_hub_name = not name.startswith((".", os.sep)) and name.count("/") <= 1
    if not is_hub_name and not os.path.isdir(name):
        raise UserError(f"Cannot load {name}: there is no folder {os.path.abspath(name)}.")
    try:
        with quiet():
            return loader.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # Each library and file format has error types of its own.
        reason = str(error).strip().partition("\n")[0][:300]
        raise UserError(
            f"{loader.__name__} cannot load {name}: {reason}\nCheck the name and the connection, "
            "or give a whole folder that save_pretrained wrote."
        ) from error


def load_model(
    loader: object,
    name: StrPath,
    may_be_new: Callable[[str], bool] = lambda tensor: False,
    **options: object,
) -> tuple[Any, set[str]]:
    """Load a model, and refuse it if its files lack weights, where its library would only warn.

    Args:
        loader: A model class of transformers or diffusers, such as `AutoModel`.
        name: A name on the hub, or a folder that `save_pretrained` wrote.
        may_be_new: Says by a tensor's name whether it may start at random, as a new head does.
        **options: Further arguments of `from_pretrained`.

    Returns:
        The model, and the names of the tensors for which the files had no fitting weights.

    Raises:
        UserError: If the model cannot be loaded, or lacks weights that may not be new.
    """
    model, report = load(loader, name, output_loading_info=True, **options)
    new = set(report["missing_keys"])
    new.update(each if isinstance(each, str) else each[0] for each in report["mismatched_keys"])
    lacking = sorted(tensor for tensor in new if not may_be_new(tensor))
    if lacking:
        raise UserError(
            f"{name} lacks {len(lacking)} tensors that its config calls for, such as {lacking[0]}. "
            "Give a model of the right kind, or download it again."
        )
    # The libraries map the files into memory. If a file were overwritten during a run, even weights
    # that have trained would take its values.
    for tensor in [*model.parameters(), *model.buffers()]:
        tensor.data = tensor.data.clone()
    return model, new


def build_config(transformers: Any, settings: Settings) -> Any:
    """Rebuild a config of transformers from the plain values that a checkpoint stores.

    Args:
        transformers: The imported library.
        settings: The config's `to_dict()`. Entries that would fetch and run code are dropped.

    Returns:
        The config.
    """

    def without_code(entries: Settings) -> Settings:
        return {
            key: value
            for key, value in entries.items()
            if not (key.startswith("_") or key.endswith("_implementation") or key in _CODE_ENTRIES)
        }

    with quiet():
        inert = json.loads(json.dumps(settings), object_hook=without_code)
        return transformers.AutoConfig.for_model(**inert)
