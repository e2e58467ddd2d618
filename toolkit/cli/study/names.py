"""Short names for config keys and for trials."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping

from toolkit.config.keys import untyped
from toolkit.utils import Settings, credentials

_MAX_NAME = 120


def short_keys(keys: Iterable[str]) -> dict[str, str]:
    """Return the shortest ending that makes each dotted key unique, leaving out NAME and ARGS."""
    parts = {
        key: [part for part in key.split(".") if part.upper() not in ("NAME", "ARGS")] or [key]
        for key in keys
    }

    def ending(key: str) -> str:
        own = parts[key]
        for size in range(1, len(own) + 1):
            unique = all(other[-size:] != own[-size:] for k, other in parts.items() if k != key)
            if unique and not (own[-size].isdecimal() or own[-size].upper() == "ENABLED"):
                return ".".join(own[-size:])
        return key

    return {key: ending(key) for key in parts}


def show(value: object) -> str:
    """Format a config value on one line."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {show(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(show, value)) + "]"
    if isinstance(value, bool | None):
        return json.dumps(value)
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def trial_name(setting: Settings) -> str:
    """Return a folder name that depends only on the values, not on their spelling or order."""
    values = {
        key.lower(): show(value) for key, value in credentials.hide_all(untyped(setting)).items()
    }
    short = short_keys(values)
    keys = sorted(values, key=lambda key: (key == "seed", short[key]))
    full = ",".join(f"{short[key]}={values[key]}" for key in keys) or "default"
    if re.fullmatch(r"(?a)\w[\w=,.+-]*", full) and len(full) <= _MAX_NAME:
        return full
    safe = re.sub(r"(?a)[^\w=,.+-]+", "_", full.replace(", ", "_")).lstrip(".-")
    digest = hashlib.sha256(full.encode(errors="backslashreplace")).hexdigest()[:8]
    return f"{safe[: _MAX_NAME - 9]}-{digest}"
