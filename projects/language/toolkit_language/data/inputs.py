"""Turning the arguments of `toolkit predict` into texts."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from toolkit.config import CfgNode
from toolkit.utils import UserError

from .columns import Role, first_columns, read_columns
from .sources import JSON_SUFFIXES, TABLE_SUFFIXES, TEXT_SUFFIXES, Source, files_at


def texts_to_predict(cfg: CfgNode, inputs: Sequence[str], key: str) -> list[str]:
    """Return the texts in `inputs`, each of which is a table, a text file, a folder or a text.

    A text file that is named directly gives one text for each line. A text file inside a folder is
    one text as a whole.

    Args:
        key: The key of `TEXT` that names the column to read from a table.
    """
    texts: list[str] = []
    for given in inputs:
        path = os.path.expanduser(given)
        # A mistyped file name must not get a prediction as if it were a text.
        is_named_like_a_file = given.lower().endswith(
            (*TABLE_SUFFIXES, *JSON_SUFFIXES, *TEXT_SUFFIXES)
        ) and (" " not in given or os.path.isdir(os.path.dirname(path)))
        if os.path.exists(path) or is_named_like_a_file:
            for source in files_at(Path(path)):
                texts += _texts_in(source, Role.of(cfg, key), by_line=not os.path.isdir(path))
        else:
            texts.append(given.encode(errors="replace").decode())
    if not texts:
        raise UserError(f"There are no texts in {', '.join(inputs)}.")
    return texts


def _texts_in(source: Source, role: Role, by_line: bool) -> Iterator[str]:
    if source.is_running:
        text = "".join(source.blocks())
        yield from filter(str.strip, text.split("\n")) if by_line else [text]
        return
    # New data need not name its column as the training data did.
    roles = role, Role(role.key), Role("COLUMN")
    columns = first_columns(source, roles)
    role = next((each for each in roles if each.candidates(columns)), role)
    yield from (text for _, (text,) in read_columns(source, [role]))
