"""Finding a table's columns of text, by the names that the user gave or by the usual ones."""

from collections.abc import Iterator, Sequence

from toolkit.config import CfgNode
from toolkit.data import LABEL_NAMES
from toolkit.utils import UserError
from toolkit.utils.tables import Record, Table

# If a table has several of a key's usual names, the first in the tuple wins. Without that name, the
# table is refused as ambiguous.
TEXTS = ["text", "texts", "sentence", "content", "document", "body", "message", "review"]
TEXTS += ["comment", "tweet", "utterance", "question", "query", "description", "title"]
PROMPTS = ("prompt", "instruction", "question", "input", "context", "source")
RESPONSES = ("response", "completion", "answer", "output", "target")
CONVERSATIONS = ("messages", "conversations", "conversation")
_PAIRS = [("premise", "hypothesis"), ("text", "text_pair"), ("text_a", "text_b")]
_PAIRS += [(f"{name}1", f"{name}2") for name in ("sentence", "question", "text")]

USUAL_NAMES = (*TEXTS, *PROMPTS, *RESPONSES, *CONVERSATIONS, *sum(_PAIRS, ()), "chosen")

Input = str | tuple[str, ...]
"""What a classifier takes: a text, or a pair of texts."""


def text_columns(cfg: CfgNode, table: Table, named: Sequence[str]) -> list[str]:
    """Return the columns of an input: those that are `named`, or else the usual ones."""
    pair = next((names for names in _PAIRS if all(map(table.find, names))), ())
    labels = map(table.find, cfg.TEXT.LABEL_COLUMN or LABEL_NAMES)
    found = table.pick(named or pair, TEXTS, "TEXT.COLUMN")
    return found or only_other(table, list(filter(None, labels)), "TEXT.COLUMN", "text")


def only_other(table: Table, used: list[str], key: str, usual: str) -> list[str]:
    """Return the column that is left beside `used`. Refuse the table if there is not just one."""
    others = table.others(used)
    if len(others) != 1:
        shown = ", ".join(repr(column[:40]) for column in table.columns[:20])
        raise UserError(
            f"{table.name} has no column {usual!r}; its columns are {shown}. Name the right one "
            f"in {key}, or give the file a header."
        )
    return others


def joined(table: Table, number: int, record: Record, columns: list[str]) -> str:
    """Return a record's texts, joined by a blank line. Only the first column must be present."""
    texts = (table.text(number, record, c) for c in columns if c in record or c == columns[0])
    return "\n\n".join(filter(None, texts))


def read_inputs(table: Table, columns: list[str], as_pairs: bool) -> Iterator[tuple[int, Input]]:
    """Yield each record's number, and its text or its pair of texts."""
    if as_pairs and len(columns) != 2:
        raise UserError(f"The model takes pairs. Name two columns of {table.name} in TEXT.COLUMN.")
    for number, record in table.rows(columns):
        if as_pairs:
            yield number, tuple(table.text(number, record, column) for column in columns)
        else:
            yield number, joined(table, number, record, columns)
