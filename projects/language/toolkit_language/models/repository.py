"""What `hf/<hub name or folder>` holds: a model's config, tokenizer and weights."""

import glob
import json
import math
import os
from typing import Any

from toolkit.modeling import hub
from toolkit.utils import Settings, UserError, file_io, require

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


def load_tokenizer(where: str) -> Any:
    try:
        tokenizer = hub.load(library().AutoTokenizer, where)
    except UserError as error:
        # transformers 4 raises these errors when the tokenizer's files are missing.
        if not isinstance(error.__cause__, TypeError | AttributeError | ImportError):
            raise
        tokenizer = None
    # Without files, transformers 5 makes a tokenizer that knows only its special tokens.
    is_fast = hasattr(tokenizer, "backend_tokenizer")
    if not is_fast or len(tokenizer) <= len(set(tokenizer.all_special_tokens)):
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


def load_config(where: str) -> Settings:
    """A model's architecture, as plain data."""
    config = hub.load(library().AutoConfig, where).to_dict()
    return json.loads(json.dumps(config, default=str))


def load_generation_config(where: str) -> Settings:
    """The model's `generation_config.json`, or nothing if it has none."""
    try:
        path = library().utils.cached_file(where, "generation_config.json")
    except OSError:
        return {}
    return json.loads(file_io.read_text(path)) if path else {}


def position_limit(settings: Settings) -> float:
    """The most tokens that the model with this config takes, which may be infinitely many."""
    limit = getattr(hub.build_config(library(), settings), "max_position_embeddings", None)
    if not limit or limit < 0:
        return math.inf
    return limit - 2 if settings["model_type"] in _OFFSET_POSITIONS else limit
