"""Loading weights into a model: strictly, except for a new head when fine-tuning."""

from collections import Counter
from collections.abc import Mapping

from torch import Tensor, nn

from toolkit.utils import (
    CheckpointState,
    State,
    StrPath,
    UserError,
    did_you_mean,
    logger,
    torch_compat,
)

from . import encoders
from .files import Checkpoint, is_toolkit_checkpoint, open_checkpoint
from .foreign import as_transformers_reads, is_outside_base, is_transformers_model, with_tied
from .lazy import read_all

_WRAPPERS = ("module.", "_orig_mod.")


def load_weights(
    model: nn.Module,
    path: StrPath,
    kind: str = "auto",
    into: str = "",
    allow_new_head: bool = False,
    part: str = "",
) -> None:
    """Load a checkpoint, a bare state dict or a safetensors file into `model`, in place.

    Names and shapes must match, apart from the prefixes that DDP and `torch.compile` add. From a
    checkpoint of MoCo, SwAV, MoBY or DINO, only the query or student encoder is loaded. If the
    function is called while a model is being built under FSDP, each rank reads only its own shards.

    Args:
        model: the module to load into.
        path: a path, URL or folder, as for `read_checkpoint`.
        kind: `raw` for the trained weights, `ema` for their moving average, or `auto` for the
            average if the checkpoint has one.
        into: the dotted name of the submodule that gets the weights, as for `MODEL.WEIGHTS_INTO`.
            The rest of the model is left unchanged.
        allow_new_head: if only the head or last layer does not fit, keep its initial weights
            instead of raising.
        part: the dotted name of the part of the file to load, as for `MODEL.WEIGHTS_FROM`.

    Raises:
        UserError: if the file cannot be read, if the weights do not fit, if `into` or `part` names
            nothing, if `kind` is `ema` and there is no average, or if the checkpoint leaves out
            frozen weights.
    """
    # During a build on the meta device, a torch function mode makes deferred weights look real.
    with torch_compat.without_torch_functions():
        lazily = any(p.is_meta for p in model.parameters())
    checkpoint = Checkpoint(str(path), open_checkpoint(path, lazily))
    load_part(model, checkpoint, kind, into, allow_new_head, part)


def load_part(
    model: nn.Module, checkpoint: Checkpoint, kind: str, into: str, allow_new_head: bool, part: str
) -> None:
    """Like `load_weights`, for a file that is already open."""
    checkpoint.refuse_if_partial()
    weights = checkpoint.weights(kind)
    if part:
        weights = _part_of(checkpoint, weights, part)
    try:
        target = model.get_submodule(into)
    except AttributeError:
        hint = did_you_mean(into, filter(None, dict(model.named_modules())))
        raise UserError(
            f"MODEL.WEIGHTS_INTO: the model has no submodule {into!r}. {hint}"
        ) from None
    if not (is_toolkit_checkpoint(checkpoint.state) or is_transformers_model(target)):
        weights = _encoder_or_all(target, weights, checkpoint)
    fit_weights(target, weights, checkpoint.path, allow_new_head)
    loaded = set(target.parameters())
    rest = [name for name, parameter in model.named_parameters() if parameter not in loaded]
    _log_names(f"Outside {into}, these keep their initial values", rest)


def _encoder_or_all(model: nn.Module, weights: State, checkpoint: Checkpoint) -> State:
    flat = _flattened(weights)
    own = _flattened(model.state_dict())
    if layout := encoders.find_layout(flat, own):
        inside = _under(flat, layout.prefix)
        weights = {name: inside[name] for name in inside if not name.startswith(layout.projection)}
        others = [name for name in flat if name.removeprefix(layout.prefix) not in weights]
        text = f"{checkpoint.path} has the layout of {layout.method}. Only its encoder is taken"
        _log_names(f"{text}, and not", others or ["anything else"])
    layout = encoders.find_layout(_flattened(checkpoint.weights("raw")))
    encoders.check_attention_heads(model, _flattened(weights), layout, checkpoint)
    return encoders.with_timm_swin_names(weights, own)


def trained_preprocessing(state: CheckpointState) -> State:
    """Return what a file says about the images that its weights expect, as entries of `info`."""
    if is_toolkit_checkpoint(state):
        return state["info"]
    return encoders.normalization(_flattened(Checkpoint("", state).weights("raw")))


def _part_of(checkpoint: Checkpoint, weights: State, part: str) -> State:
    """Return the tensors under `part`, looking first in the model's `weights`, then elsewhere."""
    state = checkpoint.state
    prefix = part.rstrip(".") + "."
    task = state["task"] if is_toolkit_checkpoint(state) else {}
    places = [_flattened(each) for each in (weights, task, state)]
    for flat in places:
        if found := _under(flat, prefix):
            others = [name for name in places[0] if not name.startswith(prefix)]
            _log_names(f"Only {part} is taken from {checkpoint.path}, and not", others)
            return found
    parts = {".".join(name.split(".")[: prefix.count(".")]) for flat in places for name in flat}
    raise UserError(
        f"MODEL.WEIGHTS_FROM: {checkpoint.path} has no part {part!r}. "
        f"{did_you_mean(part, parts, 20)}"
    )


def _under(weights: State, prefix: str) -> State:
    return {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}


def _flattened(tree: Mapping[str, object], prefix: str = "") -> State:
    """Return every tensor by its dotted name, without the prefixes of DDP and `torch.compile`."""
    flat: State = {}
    for name, value in tree.items():
        name = prefix + _unwrapped(str(name), {})
        if isinstance(value, Mapping):
            flat |= _flattened(value, f"{name}.")
        elif isinstance(value, Tensor):
            flat[name] = value
    return flat


def _log_names(text: str, names: list[str]) -> None:
    """Log `names` after `text`, if there are any. Many are counted by top-level module instead."""
    if len(names) > 8:
        counts = Counter(name.partition(".")[0] for name in names)
        names = [f"{top} ({count} tensors)" for top, count in counts.items()]
    if names:
        logger.info("%s: %s.", text, ", ".join(names))


def fit_weights(
    model: nn.Module, weights: State, source: str, allow_new_head: bool = False
) -> None:
    """Load a state dict whose names and shapes match the model's, or raise a UserError."""
    own = model.state_dict()
    weights = with_tied({_unwrapped(str(name), own): weights[name] for name in weights}, model)
    unused = [name for name in weights if name not in own]
    by_transformers = is_transformers_model(model) and weights.keys() != own.keys()
    if by_transformers:
        found, unused = as_transformers_reads(model, weights)
        weights |= found
    computed = torch_compat.unsaved_buffer_names(model)
    _log_names("The model computes these for itself", sorted(computed.intersection(unused)))
    unused = [name for name in unused if name not in computed]
    misshapen = [name for name in own if name in weights and _differ(own[name], weights[name])]
    missing = [name for name in own if name not in weights and "num_batches_tracked" not in name]
    new = misshapen + missing
    if new or unused:
        head_only = _within_head(new, own) and _within_head(unused, weights)
        head_only |= by_transformers and all(is_outside_base(model, name) for name in new + unused)
        if not (allow_new_head and head_only and len(new) < len(own)):
            shapes = [
                f"{name} is {tuple(getattr(weights[name], 'shape', ()))}, "
                f"not {tuple(own[name].shape)}"
                for name in misshapen
            ]
            raise _misfit(source, {"wrong shape": shapes, "missing": missing, "unused": unused})
        if new:
            logger.info("New head: %s keep initial values.", ", ".join(new))
        _log_names(f"The old head in {source} is not used", unused)
    fitting = {
        # A module copies weights but keeps extra state as given, so that must not be lazy.
        name: read_all(value) if name.endswith("_extra_state") else value
        for name, value in weights.items()
        if name in own and name not in misshapen
    }
    model.load_state_dict(fitting, strict=False)


def _unwrapped(name: str, own: State) -> str:
    """Remove the prefixes of DDP and `torch.compile`, unless the model has `name` itself."""
    while name not in own and name.startswith(_WRAPPERS):
        name = name.partition(".")[2]
    return name if name in own else name.replace("._orig_mod.", ".")


def _differ(ours: object, theirs: object) -> bool:
    if not isinstance(ours, Tensor) or nn.parameter.is_lazy(ours):
        return False
    return getattr(theirs, "shape", None) != ours.shape


def _within_head(names: list[str], state: State) -> bool:
    """Return whether all `names` are in the last layer of `state`, or in a child such as `fc`."""
    last = next(reversed(state), "").rpartition(".")[0]
    heads = ("head", "fc", "classifier")
    return all(name.rpartition(".")[0] == last or name.split(".")[0] in heads for name in names)


def _misfit(source: str, problems: dict[str, list[str]]) -> UserError:
    lines = ""
    for label, items in problems.items():
        if items:
            more = f", and {len(items) - 3} more" if len(items) > 3 else ""
            lines += f"  {label}: {'; '.join(items[:3])}{more}\n"
    return UserError(
        f"The weights in {source} do not fit the model.\n{lines}Check MODEL.NAME and MODEL.ARGS. "
        "For one part's weights, set MODEL.WEIGHTS_INTO or MODEL.WEIGHTS_FROM."
    )
