"""Finding a record's columns, by the names that the user gave or by the usual ones."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from toolkit.config import CfgNode
from toolkit.utils import UserError, did_you_mean
from toolkit.utils.tables import column_key

from .sources import Source

# The usual column names for each `TEXT` key. If a file has several, the first name in the tuple
# wins; without that name, the file is refused as ambiguous.
_USUAL_NAMES = {
    "COLUMN": (
        *("text", "texts", "sentence", "content", "document", "body", "message", "review"),
        *("comment", "tweet", "utterance", "question", "query", "description", "title"),
    ),
    "LABEL_COLUMN": (
        *("label", "labels", "class", "category", "target", "intent", "sentiment", "topic"),
    ),
    "PROMPT_COLUMN": ("prompt", "instruction", "question", "input", "context", "source"),
    "RESPONSE_COLUMN": ("response", "completion", "answer", "output", "target"),
}


@dataclasses.dataclass(frozen=True)
class Role:
    """The purpose of a column, such as holding the labels.

    Attributes:
        key: The key of `TEXT` in which the user can name the column.
        named: The column names that the user gave in that key, if any.
    """

    key: str
    named: tuple[str, ...] = ()

    @classmethod
    def of(cls, cfg: CfgNode, key: str) -> "Role":
        return cls(key, tuple(cfg.TEXT[key]))

    @property
    def expected(self) -> tuple[str, ...]:
        return self.named or _USUAL_NAMES[self.key]

    def candidates(self, columns: Sequence[str]) -> list[str]:
        """Return the `columns` that have an expected name, in the order of `expected`."""
        by_key = {column_key(column): column for column in columns}
        found = (n if n in columns else by_key.get(column_key(n)) for n in self.expected)
        return [column for column in found if column is not None]


def first_columns(source: Source, roles: Sequence[Role]) -> list[str]:
    """The columns of a source's first record."""
    records = source.records([name for role in roles for name in role.expected])
    return list(next(records, (0, {}))[1])


def read_columns(
    source: Source, roles: Sequence[Role], chosen: list[str] | None = None
) -> Iterator[tuple[int, list[str]]]:
    """Yield each record's number, and its text for each role.

    Args:
        chosen: A list to which the names of the columns that are read are appended.

    Raises:
        UserError: If a column is missing or ambiguous, or if a value is not text or a number.
    """
    records = source.records([name for role in roles for name in role.expected])
    if (first := next(records, None)) is None:
        raise UserError(f"{source.name} has no rows of data.")
    columns = _choose(source, roles, [str(name) for name in first[1]])
    if chosen is not None:
        chosen += [name for names in columns for name in names if name not in chosen]
    for number, record in itertools.chain([first], records):
        cells = ([_cell(source, number, record, name) for name in names] for names in columns)
        yield number, ["\n\n".join(filter(None, parts)) for parts in cells]


def _choose(source: Source, roles: Sequence[Role], columns: list[str]) -> list[list[str]]:
    found = [_find(source, role, columns) for role in roles]
    spare = [column for column in columns if not any(column in names for names in found)]
    if len(spare) == found.count([]) == 1 and column_key(spare[0]) not in ("id", "index", "idx"):
        found[found.index([])] = spare
    for role, names in zip(roles, found, strict=True):
        if not names:
            shown = ", ".join(repr(column[:40]) for column in columns[:20])
            raise UserError(
                f"{source.name} has no column {role.expected[0]!r}; its columns are {shown}. Name "
                f"the right one in TEXT.{role.key}, or give the file a header."
            )
    if len(found) > 1 and (shared := set(found[0]) & set(found[1])):
        raise UserError(
            f"{source.name}: the column {shared.pop()!r} cannot serve as both TEXT.{roles[0].key} "
            f"and TEXT.{roles[1].key}. Set the two keys to different columns."
        )
    return found


def _find(source: Source, role: Role, columns: list[str]) -> list[str]:
    for name in role.named:
        if not Role(role.key, (name,)).candidates(columns):
            raise UserError(
                f"{source.name} has no column {name!r}, which TEXT.{role.key} names. "
                + did_you_mean(name, columns, list_up_to=40)
            )
    found = role.candidates(columns)
    if role.named or len(found) < 2:
        return found
    if column_key(found[0]) == role.expected[0]:
        return found[:1]
    raise UserError(
        f"{source.name} has the columns {' and '.join(map(repr, found))}. Say in TEXT.{role.key} "
        "which to read."
    )


def _cell(source: Source, number: int, record: Mapping[str, Any], name: str) -> str:
    if name not in record:
        raise UserError(f"{source.place(number)} has no {name!r}. Add it, or delete the record.")
    value = record[name]
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if not isinstance(value, str | int | float):
        raise UserError(
            f"{source.place(number)}: {name!r} is a {type(value).__name__}. Give one text there."
        )
    text = str(value).replace("\r\n", "\n")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(
            f"{source.place(number)}: {name!r} holds half of a surrogate pair. Remove it."
        ) from None
    return text
