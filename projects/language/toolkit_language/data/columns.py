"""Finding a table's columns of text, by the names that the user gave or by the usual ones."""

from collections.abc import Sequence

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


def text_columns(cfg: CfgNode, table: Table, named: Sequence[str] | None = None) -> list[str]:
    """Return the columns of an input: those `named`, by default in `TEXT.COLUMN`, or usual ones."""
    named = cfg.TEXT.COLUMN if named is None else named
    pair = next((names for names in _PAIRS if all(map(table.find, names))), ())
    found = table.pick(named or pair, TEXTS, "TEXT.COLUMN")
    if found:
        return found
    labels = [table.find(name) or "" for name in cfg.TEXT.LABEL_COLUMN or LABEL_NAMES]
    return only_other(table, labels, "COLUMN", "text")


def prompt_columns(cfg: CfgNode, table: Table) -> list[str]:
    """Return the columns of `TEXT.PROMPT_COLUMN`, or an empty list if the table has none.

    Alpaca's `input` and Dolly's `context` hold what the instruction is about, so they follow it.
    """
    key = "TEXT.PROMPT_COLUMN"
    main = [] if cfg.TEXT.PROMPT_COLUMN else table.pick((), PROMPTS[:3], key)
    if main:
        return main + list(filter(None, map(table.find, ("input", "context"))))
    return table.pick(cfg.TEXT.PROMPT_COLUMN, PROMPTS, key)


def only_other(table: Table, used: Sequence[str], key: str, usual: str) -> list[str]:
    """Return the column that is left beside `used`. Refuse the table if there is not just one."""
    others = table.others(used)
    if len(others) != 1:
        shown = ", ".join(repr(column[:40]) for column in table.columns[:20])
        raise UserError(
            f"{table.name} has no column {usual!r}; its columns are {shown}. Name the right one "
            f"in TEXT.{key}, or give the file a header."
        )
    return others


def joined(table: Table, number: int, record: Record, columns: Sequence[str]) -> str:
    """Return a record's texts, joined by a blank line. Only the first column must be present."""
    present = [columns[0], *(column for column in columns[1:] if column in record)]
    return "\n\n".join(filter(None, (table.text(number, record, column) for column in present)))
