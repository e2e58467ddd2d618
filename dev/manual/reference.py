"""Assembles the generated reference."""

import functools
import re

from . import api, commands, components, keys

_PARTS = {
    "api": api.index,
    "commands": commands.helps,
    "components": components.index,
    "project keys": keys.tables,
}


def fill_in(markdown: str) -> str:
    """Replace each comment `<!-- generated: PART -->` with that part of the reference."""
    return re.sub(r"<!-- generated: (.+) -->", lambda match: _PARTS[match[1]](), markdown)


@functools.cache
def generated_pages() -> dict[str, str]:
    """The Markdown of the pages that have no file in `docs/`, by their paths on the site."""
    return api.pages() | components.pages()
