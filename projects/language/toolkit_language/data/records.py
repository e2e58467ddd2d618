"""Reading records of prompts and responses, of conversations, and of preferences."""

import json
import operator
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any, NamedTuple

from toolkit.config import CfgNode
from toolkit.utils import UserError
from toolkit.utils.tables import Table

from .columns import CONVERSATIONS, PROMPTS, RESPONSES, joined, only_other

Message = dict[str, Any]
Turns = str | list[Message]
"""Plain text, or a list of messages that each have a `role` and a `content`."""

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES |= {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_PROMPT_KEY = "TEXT.PROMPT_COLUMN"
_RESPONSE_KEY = "TEXT.RESPONSE_COLUMN"


class Exchange(NamedTuple):
    """One record: a prompt, its response or its two rival responses, and any tools to call."""

    prompt: Turns
    responses: list[Turns]
    tools: object


def as_messages(turns: Turns, role: str) -> list[Message]:
    return [{"role": role, "content": turns}] if isinstance(turns, str) else turns


def read_exchanges(cfg: CfgNode, table: Table, count: int) -> Iterator[tuple[int, Exchange]]:
    """Yield each record's number and exchange.

    Args:
        count: The number of responses in a record: 0 to predict, 1 to imitate, or 2 to compare. A
            whole conversation is one response to an empty prompt. To predict, it is the prompt, up
            to its last question.

    Raises:
        UserError: If the columns are missing or ambiguous, or a message is malformed.
    """
    is_named = cfg.TEXT.PROMPT_COLUMN or cfg.TEXT.RESPONSE_COLUMN
    whole = None if is_named or count == 2 else table.find(*CONVERSATIONS)
    columns = [[], [whole]] if whole else _columns(cfg, table, count)
    system = table.find("system", "system_prompt")
    tools = table.find("tools")
    for number, record in table.rows():
        place = table.place(number)
        parts: list[Any] = []
        for names in columns:
            value = record.get(names[0]) if len(names) == 1 else None
            if names == [whole] or isinstance(value, list | Mapping):
                parts.append(_messages(_parsed(value, place), place))
            else:
                parts.append(joined(table, number, record, names) if names else [])
        prompt, *responses = parts
        # Many preference files have the prompt at the start of both responses.
        starts = (as_messages(response, "assistant")[0]["role"] for response in responses)
        is_repeated = count == 2 and "assistant" not in starts
        if is_repeated or not (columns[0] or whole):
            are_equal = map(operator.eq, responses[0][:-1], responses[1][:-1])
            shared = sum(takewhile(bool, are_equal))
            prompt = responses[0][:shared]
            responses = [each[shared:] for each in responses]
        if system and record.get(system) and not is_repeated:
            text = table.text(number, record, system)
            if isinstance(prompt, str) and not cfg.TEXT.CHAT:
                prompt = f"{text}\n\n{prompt}"
            else:
                prompt = as_messages(text, "system") + as_messages(prompt, "user")
        if whole and not count:
            prompt += responses.pop()
            if prompt[-1]["role"] == "assistant":
                prompt.pop()
        offered = _parsed(record.get(tools) or None, place) if tools else None
        yield number, Exchange(prompt, responses, offered)


def _columns(cfg: CfgNode, table: Table, count: int) -> list[list[str]]:
    """Return the columns of the prompt, and then those of each response."""
    named = cfg.TEXT.RESPONSE_COLUMN
    prompt = table.pick(cfg.TEXT.PROMPT_COLUMN, PROMPTS[:3], _PROMPT_KEY)
    if prompt and not cfg.TEXT.PROMPT_COLUMN:
        # Alpaca's `input` and Dolly's `context` hold what the instruction is about.
        prompt += filter(None, map(table.find, ("input", "context")))
    prompt = prompt or table.pick((), PROMPTS, _PROMPT_KEY)
    if count == 2:
        rivals = table.pick(named or ("chosen", "rejected"), (), _RESPONSE_KEY)
        if len(rivals) != 2:
            raise UserError(f"{_RESPONSE_KEY} must name the chosen and the rejected response.")
        return [prompt, rivals[:1], rivals[1:]]
    response = table.pick(named, RESPONSES, _RESPONSE_KEY) if count else []
    prompt = prompt or only_other(table, response, _PROMPT_KEY, "prompt")
    if not count:
        return [prompt]
    if set(prompt) & set(response):
        raise UserError(
            f"{table.name}: set {_PROMPT_KEY} and {_RESPONSE_KEY} to different columns."
        )
    return [prompt, response or only_other(table, prompt, _RESPONSE_KEY, "response")]


def _parsed(value: object, place: str) -> Any:
    """A list may be written as JSON, since a CSV file holds only texts."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise UserError(f"{place}: the messages or tools are not valid JSON ({error}).") from None


def _messages(given: object, place: str) -> list[Message]:
    """Return OpenAI's or ShareGPT's messages in the form that chat templates take."""
    messages = []
    items = given if isinstance(given, list) and given else [given]
    for item in items:
        if not isinstance(item, Mapping):
            raise UserError(
                f'{place}: give a list of messages, each with a "role" and a "content".'
            )
        message = {key: value for key, value in item.items() if value is not None}
        written = message.pop("from", message.get("role"))
        role = _ROLES.get(str(written).strip().lower())
        if role is None:
            raise UserError(f"{place}: the role {written!r} is none of {', '.join(_ROLES)}.")
        default = "" if message.get("tool_calls") else None
        content = message.pop("value", message.get("content", default))
        if isinstance(content, list) and all("text" in part for part in content):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise UserError(f'{place}: a message of the {role} has no text as its "content".')
        messages.append(message | {"role": role, "content": content})
    return messages
