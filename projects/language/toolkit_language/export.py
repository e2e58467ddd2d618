"""`toolkit export --format transformers`: a folder for `pipeline` and `from_pretrained`."""

import copy
import json
from pathlib import Path
from typing import Any

import torch

from toolkit.engine import EXPORT_REGISTRY
from toolkit.modeling import hub
from toolkit.tasks import Task
from toolkit.utils import RunError, UserError, file_io

from .causal import CausalLanguageTask
from .models import repository
from .models.gpt import GPT
from .models.pretrained import auto_class
from .task import TextTask

_TOLERANCE = 1e-3
_PROBE = "Where is my card? I've waited 12 days,\nand   it's NOT here."


@EXPORT_REGISTRY.register("transformers")
def write_transformers(task: Task, path: Path, /) -> float:
    """Writes a text model and its tokenizer as a folder that transformers loads.

    Adapters are merged into the weights. The folder is first written to a temporary place and
    loaded again. It is moved to `path` only if it gives the same tokens and logits as the task.

    Args:
        task: A `text_classification` or `causal_lm` task.
        path: The folder to create. If it exists, it must be empty.

    Returns:
        The largest absolute difference between the task's and the exported model's logits, on one
        test sentence.

    Raises:
        UserError: If the task is not a text task, if transformers has no architecture for its
            model, or if `path` exists and is not an empty folder.
        RunError: If the folder cannot be written, or gives different tokens or logits.
    """
    if not isinstance(task, TextTask):
        raise UserError(f"--format transformers is for text tasks, not for {task.cfg.TASK.NAME}.")
    with file_io.new_folder(path) as folder:
        try:
            with hub.quiet():
                _model_of(task).save_pretrained(folder)
                _tokenizer_of(task).save_pretrained(folder)
            if isinstance(task, CausalLanguageTask):
                _write_generation_config(task, folder)
            return _difference(task, str(folder))
        except (UserError, RunError):
            raise
        except Exception as error:  # transformers and safetensors have error types of their own.
            raise RunError(f"Cannot write {path}: {error}. Nothing was written.") from error


def _model_of(task: TextTask) -> Any:
    model: Any = task.model
    if isinstance(model, GPT):
        return _as_gpt2(model)
    if hasattr(model, "merge_and_unload"):
        return copy.deepcopy(model).float().merge_and_unload()
    if not hasattr(model, "save_pretrained"):
        raise UserError(
            f"transformers has no architecture for MODEL.NAME {task.cfg.MODEL.NAME}. Use --format "
            "safetensors."
        )
    return model


def _write_generation_config(task: CausalLanguageTask, folder: Path) -> None:
    """Keep the published settings, and stop at the same tokens as the task.

    transformers' own writer is not used, because it refuses some settings that it reads.
    """
    settings = {"pad_token_id": task.tokenizer.pad} | task.info.get("generation", {})
    settings.pop("_from_model_config", None)  # With it, transformers may prefer the model's config.
    ends = task.end_tokens()
    settings["eos_token_id"] = ends[0] if len(ends) == 1 else ends or None
    (folder / "generation_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def _as_gpt2(gpt: GPT) -> Any:
    """Convert our GPT to transformers' GPT-2, which is the same network if its biases are zero."""
    library = repository.library()
    first = gpt.get_submodule("blocks.0.attention")
    config = library.GPT2Config(
        vocab_size=gpt.tokens.num_embeddings,
        n_positions=gpt.positions.num_embeddings,
        n_embd=gpt.tokens.embedding_dim,
        n_layer=len(gpt.blocks),
        n_head=first.heads,
        activation_function="gelu",
        embd_pdrop=gpt.dropout.p,
        resid_pdrop=gpt.dropout.p,
        attn_pdrop=0.0,
        bos_token_id=None,
        eos_token_id=None,
    )
    model = library.GPT2LMHeadModel(config)  # A new model's biases are zero.
    # Both list their weights in the same order, but GPT-2's blocks store the matrices transposed.
    weights = [each for name, each in model.named_parameters() if name.endswith("weight")]
    for (name, ours), theirs in zip(gpt.named_parameters(), weights, strict=True):
        theirs.copy_(ours.t() if name.startswith("blocks") else ours)
    return model


def _tokenizer_of(task: TextTask) -> Any:
    tokenizer = task.tokenizer
    is_classifier = "classes" in task.info
    # A pipeline cannot make batches without a pad token.
    pad = tokenizer.backend().id_to_token(tokenizer.pad)
    return tokenizer.to_transformers(
        model_max_length=task.encoding.max_length,
        model_input_names=task.input_names if is_classifier else ["input_ids", "attention_mask"],
        padding_side="right" if is_classifier else "left",
        chat_template=tokenizer.state.get("chat_template"),
        clean_up_tokenization_spaces=False,
        pad_token=pad if pad in tokenizer.special.values() else None,
    )


def _difference(task: TextTask, folder: str) -> float:
    """Return the largest difference in a logit. Raise RunError if rounding cannot explain it."""
    known = task.tokenizer.state.get("characters", _PROBE)
    text = "".join(character for character in _PROBE if character in known) or known
    ours = torch.from_numpy(task.encoding.frame([text])[0][0][:1])
    exported = hub.load(repository.library().AutoTokenizer, folder)
    theirs = exported(text, truncation=True, return_tensors="pt")
    if not ours.equal(theirs["input_ids"]):
        raise RunError("The exported tokenizer gives other tokens. Nothing was written.")
    live = task.logits(ours)
    found = hub.load(auto_class(task.info), folder)(**theirs).logits
    gap = float(live.float().dist(found.float(), torch.inf))
    tolerance = max(_TOLERANCE, 8 * torch.finfo(live.dtype).eps)
    if not gap <= tolerance * max(float(live.abs().max()), 1):
        raise RunError(f"The exported model's logits are off by {gap:.2g}. Nothing was written.")
    return gap
