"""Keeping passwords and access tokens out of everything that is stored or shown.

A secret is replaced by a mark such as `<hidden-3fa9c2d1>`. Its digits come from a slow hash, so two
texts are equal with their secrets hidden only if they were equal before. The download cache and the
comparison of configs rely on that.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

_MARK = re.compile(r"<hidden-[0-9a-f]{8}>")
_PASSED_ON = "TOOLKIT_SECRETS"

_URL = re.compile(r"\b[a-zA-Z][\w+.-]{0,20}://[^\s'\"]*[^\s'\".,:)\]}]")
_LOGIN = re.compile(r"(?<=://)[^/?#]+(?=@)")
_PARAMETER = re.compile(r"(?<=[?&])(?:([^=&#]*)=)?([^&#]+)")
_SECRET_PARAMETER = re.compile(r"token|key|sig|pass|pw|secret|auth|cred|code", re.IGNORECASE)
_LONGEST_PLAIN_VALUE = 7  # Values such as `dl=1` and `download=true` give no access.

# A tokenizer's `eos_token` and a layer's `key` are no secrets, so only these whole names count.
_NAMES = (
    r"(?:(?:access|api|auth|hf|hub|use_auth|session)[_-]?)?token|authorization"
    r"|(?:\w+[_-])?(?:password|passwd|secret|(?:api|access|secret)[_-]?key)"
)
_SECRET_NAME = re.compile(_NAMES, re.IGNORECASE)
# These are `token: VALUE`, `token=VALUE`, `ARGS.token VALUE` and a header's `Bearer VALUE`.
_SETTING = re.compile(
    rf"((?:(?<![\w-])(?:{_NAMES})['\"]?(?:: *|=)|\.(?:{_NAMES}) )['\"]?(?:Bearer |Basic )?|Bearer )"
    r"([^\s,'\"}\]&]{6,})",
    re.IGNORECASE,
)


@lru_cache(1024)
def _mark(secret: str) -> str:
    if _MARK.search(secret):
        return secret
    hashed = hashlib.pbkdf2_hmac("sha256", secret.encode(errors="replace"), b"toolkit", 50_000)
    return f"<hidden-{hashed[:4].hex()}>"


def _hide_parameter(match: re.Match[str]) -> str:
    name, value = match.groups("")
    if len(value) <= _LONGEST_PLAIN_VALUE and not _SECRET_PARAMETER.search(name):
        return match[0]
    return match[0].removesuffix(value) + _mark(value)


def _hide_in_url(match: re.Match[str]) -> str:
    url = _LOGIN.sub(lambda login: _mark(login[0]), match[0], count=1)
    return _PARAMETER.sub(_hide_parameter, url)


def hide(text: str, name: str = "") -> str:
    """Return `text` without its secrets. `name` is the key whose value it is, if it is one."""
    # A model may have an argument `token` that names one, such as `register` or `[CLS]`.
    is_word = name.lower() == "token" and re.fullmatch(r"[a-z_]{,15}|[<\[].*[>\]]", text)
    if _SECRET_NAME.fullmatch(name) and len(text) >= 6 and not is_word:
        return _mark(text)
    return _SETTING.sub(lambda match: match[1] + _mark(match[2]), _URL.sub(_hide_in_url, text))


def has_mark(value: object) -> bool:
    """Whether `value` is a text from which a secret has been removed."""
    return isinstance(value, str) and bool(_MARK.search(value))


def _map_texts(function: Callable[[str, str], str], tree: object, name: str = "") -> Any:
    if isinstance(tree, Mapping):
        return {
            key: _map_texts(function, value, str(key).rpartition(".")[2])
            for key, value in tree.items()
        }
    if isinstance(tree, list | tuple):
        return [_map_texts(function, item, name) for item in tree]
    return function(tree, name) if isinstance(tree, str) else tree


def hide_all(tree: object) -> Any:
    """Return a copy of nested dicts and lists, without the secrets in their texts."""
    return _map_texts(hide, tree)


def pass_on(tree: object) -> None:
    """Put the secrets of a config into the environment, for jobs that read its saved copy."""
    known = json.loads(os.getenv(_PASSED_ON, "{}"))

    def note(text: str, name: str) -> str:
        if hide(text, name) != text:
            known[hide(text, name)] = text
            os.environ[_PASSED_ON] = json.dumps(known)
        return text

    _map_texts(note, tree)


def restore_all(tree: object) -> Any:
    """Undo `hide_all` for the texts that `pass_on` noted in this process or its parent.

    Only whole texts are restored, so a config cannot send a secret to another address.
    """
    known = json.loads(os.getenv(_PASSED_ON, "{}"))
    return _map_texts(lambda text, name: known.get(text, text), tree)
