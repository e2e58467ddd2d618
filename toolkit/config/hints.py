"""What to suggest for a key that does not exist."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path

from toolkit.utils import did_you_mean
from toolkit.utils.arguments import USUAL_NAMES

from . import yaml_text
from .plugins import installed_plugins


@functools.cache
def foreign_keys() -> dict[str, str]:
    """Return what this toolkit has for each key of other toolkits."""
    path = Path(__file__).with_name("foreign_keys.yaml")
    return yaml_text.parse(path.read_text("utf-8"), path.name)


def describe_unknown_key(
    prefix: str, name: str, value: object, section: Mapping[str, object]
) -> str:
    """Return the error for the unknown key `name` of `section`, whose dotted path is `prefix`.

    A section of another toolkit gets a line for each key under it.
    """
    if not prefix and name.lower() in installed_plugins():
        return f"There is no key {name}. Add {name.lower()} to PLUGINS."
    close = did_you_mean(name, section, list_up_to=0)
    hints = {path: _foreign_hint(path) for path in _leaves(prefix + name, value)}
    # Under a section that is only mistyped, such as SOLVR, the keys themselves may be right.
    is_mistyped_section = close and isinstance(value, Mapping) and not _foreign_hint(prefix + name)
    if any(hints.values()) and not is_mistyped_section:
        return "\n".join(f"There is no key {path}. {hint}".rstrip() for path, hint in hints.items())
    hint = close or did_you_mean(name, section, list_up_to=30)
    if "ARGS" in section and not close:
        # Arguments are written in lower case, so a key in capitals is probably not meant as one.
        place = f"write {prefix}ARGS.{name}" if name.islower() else f"it goes under {prefix}ARGS"
        hint = f"If it is an argument that `toolkit list` shows for the component, {place}."
    for inner, child in section.items():
        if isinstance(child, Mapping) and name.upper() in child and name.upper() != "NAME":
            hint = f"Did you mean {prefix}{inner}.{name.upper()}?"
            break
    return f"There is no key {prefix}{name}. {hint}".rstrip()


def _foreign_hint(path: str) -> str:
    parts = path.upper().split(".")
    for length in range(len(parts), 0, -1):
        ours = foreign_keys().get(".".join(parts[:length]))
        if ours:
            return f"For that, this toolkit has {ours}."
    # A plugin's section may have a rate or a batch size of its own.
    is_general = len(parts) == 1 or parts[0] in ("SOLVER", "TRAIN", "SCHEDULER", "DATALOADER")
    ours = USUAL_NAMES.get(parts[-1].lower())
    return f"Did you mean {ours}?" if ours and is_general else ""


def _leaves(path: str, value: object) -> Iterator[str]:
    if isinstance(value, Mapping) and value:
        for name, child in value.items():
            yield from _leaves(f"{path}.{name}", child)
    else:
        yield path
