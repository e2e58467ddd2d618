"""Turning the arguments of `toolkit predict` into inputs."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from toolkit.utils import UserError
from toolkit.utils.tables import Table

from .sources import SUFFIXES, sources_of

Input = TypeVar("Input")


def inputs_to_predict(
    arguments: Sequence[str], read: Callable[[Table], Iterable[Input]]
) -> list[Input | str]:
    """Return the inputs in `arguments`, each of which is a table, a text file, a folder or a text.

    A text file that is named directly gives one text for each line. A text file inside a folder is
    one text as a whole.

    Args:
        read: Gives the inputs in a table.
    """
    inputs: list[Input | str] = []
    for given in arguments:
        path = os.path.expanduser(given)
        # A mistyped file name must not get a prediction as if it were a text.
        is_named_like_a_file = given.lower().endswith(SUFFIXES) and (
            " " not in given or os.path.isdir(os.path.dirname(path))
        )
        if not (os.path.exists(path) or is_named_like_a_file):
            inputs.append(given.encode(errors="replace").decode())
            continue
        for source in sources_of(path, given):
            if source.table:
                inputs += read(source.table)
            elif os.path.isdir(path):
                inputs.append("".join(source.blocks()))
            else:
                inputs += [line for line in "".join(source.blocks()).split("\n") if line.strip()]
    if not inputs:
        raise UserError(f"There are no texts in {', '.join(arguments)}.")
    return inputs
