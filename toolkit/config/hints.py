"""What to suggest for a key that does not exist."""

from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path

from toolkit.utils import did_you_mean
from toolkit.utils.arguments import USUAL_NAMES

from . import yaml_text
from .plugins import installed_plugins


@cache
def foreign_keys() -> dict[str, str]:
    """Return what this toolkit has for each key of other toolkits."""
    path = Path(__file__).with_name("foreign_keys.yaml")
    return yaml_text.parse(path.read_text("utf-8"), path)


def describe_unknown_key(
    prefix: str, name: str, leaves: Collection[str], section: Mapping[str, object]
) -> str:
    """Return the error for the unknown key `name` of `section`, whose dotted path is `prefix`.

    `leaves` are the paths of the values that were given under the key. If it is a section of
    another toolkit, each of them gets a line.
    """
    path = prefix + name
    upper = name.upper()
    if path.lower() in installed_plugins():
        return f"There is no key {name}. Add {name.lower()} to PLUGINS."
    close = did_you_mean(name, section, list_up_to=0)
    # Under a section that is only mistyped, such as SOLVR, the keys themselves may be right.
    if any(map(_foreign_hint, leaves)) and (_foreign_hint(path) or not close):
        lines = (f"There is no key {leaf}. {_foreign_hint(leaf)}" for leaf in leaves)
        return "\n".join(map(str.rstrip, lines))
    hint = did_you_mean(name, section, list_up_to=30)
    if "ARGS" in section and not close:
        # Arguments are written in lower case, so a key in capitals is probably not meant as one.
        place = f"write {prefix}ARGS.{name}" if name.islower() else f"it goes under {prefix}ARGS"
        hint = f"If it is an argument that `toolkit list` shows for the component, {place}."
    for inner, child in section.items():
        if isinstance(child, Mapping) and upper in child and upper != "NAME":
            return f"There is no key {path}. Did you mean {prefix}{inner}.{upper}?"
    return f"There is no key {path}. {hint}".rstrip()


def _foreign_hint(path: str) -> str:
    parts = path.upper().split(".")
    for length in range(len(parts), 0, -1):
        if ours := foreign_keys().get(".".join(parts[:length])):
            return f"For that, this toolkit has {ours}."
    # A plugin's section may have a rate or a batch size of its own.
    is_general = len(parts) == 1 or parts[0] in ("SOLVER", "TRAIN", "SCHEDULER", "DATALOADER")
    ours = USUAL_NAMES.get(parts[-1].lower())
    return f"Did you mean {ours}?" if ours and is_general else ""
