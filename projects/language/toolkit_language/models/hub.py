"""Loading transformers' models by hub name or folder, without running any code stored with them."""

import contextlib
import glob
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from toolkit.utils import UserError, require

PREFIX = "hf"

_WEIGHTS = "model*.safetensors*"
# These model types number positions from 2, so they take two tokens fewer than their table has
# rows.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer")


def library() -> Any:
    return require("transformers", extra="language")


def location(name: str) -> str:
    """Return the hub name or absolute folder that `hf/...` names, or "" for any other name."""
    prefix, _, rest = name.partition("/")
    if prefix.lower() != PREFIX:
        return ""
    folder = os.path.expanduser(rest)
    return os.path.abspath(folder) if os.path.isdir(folder) else rest


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hide transformers' progress bars and warnings, whose advice does not apply to our users."""
    logging = library().utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def load(kind: str, where: str, **options: Any) -> Any:
    """Call `from_pretrained` of the transformers class `kind`. Raise UserError if that fails."""
    is_path = where.startswith((".", "~", os.sep)) or where.count("/") > 1
    if is_path and not os.path.isdir(where):
        raise UserError(f"{PREFIX}/{where}: there is no folder {os.path.abspath(where)}.")
    try:
        with quiet():
            loader = getattr(library(), kind)
            return loader.from_pretrained(where, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0][:300]
        raise UserError(
            f"{kind} cannot load {PREFIX}/{where}: {reason}\nCheck the name and the connection, or "
            "give a folder that save_pretrained wrote, as hf/./folder or hf//absolute/folder."
        ) from None


def load_tokenizer(where: str) -> Any:
    try:
        tokenizer = load("AutoTokenizer", where)
    except (TypeError, AttributeError, ImportError):
        # transformers 4 raises these errors when the tokenizer's files are missing.
        tokenizer = None
    # Without files, transformers 5 makes a tokenizer that knows only its special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(
        set(tokenizer.all_special_tokens)
    ):
        raise UserError(
            f"{PREFIX}/{where} has no tokenizer of the tokenizers library. Save one there, or name "
            "one in TEXT.TOKENIZER."
        )
    return tokenizer


def weights_folder(where: str) -> str:
    """Return the folder with a model's safetensors files, downloading them if needed, or ""."""
    if not os.path.isdir(where):
        client = require("huggingface_hub", extra="language")
        try:
            where = client.snapshot_download(where, allow_patterns=["config.json", _WEIGHTS])
        except OSError:  # The caller falls back on `load`, which reports the problem.
            return ""
    return where if glob.glob(_WEIGHTS, root_dir=where) else ""


def load_config(where: str) -> dict[str, Any]:
    """A model's architecture, as plain data."""
    return dict(json.loads(json.dumps(load("AutoConfig", where).to_dict(), default=str)))


def build_config(settings: Mapping[str, Any]) -> Any:
    """Build a transformers config from the output of `load_config`, as checkpoints store it."""

    def inert(entries: dict[str, Any]) -> dict[str, Any]:
        """Drop the entries that would make transformers fetch and run code."""
        return {
            key: value
            for key, value in entries.items()
            if not key.startswith("_")
            and not key.endswith("_implementation")
            and key not in ("auto_map", "custom_pipelines", "quantization_config")
        }

    with quiet():
        return library().AutoConfig.for_model(**json.loads(json.dumps(settings), object_hook=inert))


def position_limit(settings: Mapping[str, Any]) -> int | None:
    """The most tokens that the model with this config takes, if it has such a limit."""
    limit = getattr(build_config(settings), "max_position_embeddings", None)
    if not limit or limit < 0:
        return None
    return int(limit - 2 * (settings["model_type"] in _OFFSET_POSITIONS))
