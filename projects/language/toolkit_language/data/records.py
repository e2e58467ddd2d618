"""Reading records of prompts and responses, of conversations, and of preferences."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from toolkit.config import CfgNode
from toolkit.utils import UserError
from toolkit.utils.tables import Record, Table

from .columns import CONVERSATIONS, RESPONSES, joined, only_other, prompt_columns

Message = dict[str, Any]
Turns = str | list[Message]
"""Plain text, or a list of messages that each have a `role` and a `content`."""

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES |= {role: role for role in ("system", "developer", "user", "assistant", "tool")}


class Exchange(NamedTuple):
    """One record: a prompt, its response or its two rival responses, and any tools to call."""

    prompt: Turns
    responses: list[Turns]
    tools: Any = None

    @property
    def is_conversation(self) -> bool:
        return any(isinstance(turns, list) for turns in [self.prompt, *self.responses])

    def as_conversation(self) -> tuple[list[Message], list[list[Message]]]:
        """Return the prompt and the responses as messages. A plain prompt is the user's."""
        responses = [as_messages(response, "assistant") for response in self.responses]
        # Many preference files repeat the prompt at the start of both responses.
        if len(responses) > 1 and all(each[0]["role"] != "assistant" for each in responses):
            shared = min(len(shared_start(responses)), *(len(each) - 1 for each in responses))
            return responses[0][:shared], [each[shared:] for each in responses]
        return as_messages(self.prompt, "user"), responses


def as_messages(turns: Turns, role: str) -> list[Message]:
    return [{"role": role, "content": turns}] if isinstance(turns, str) else turns


def shared_start(sequences: list[Any]) -> Any:
    """Return the longest start that two texts or lists have in common."""
    first, second = sequences
    pairs = enumerate(zip(first, second, strict=False))
    return first[: next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))]


def read_exchanges(cfg: CfgNode, table: Table, count: int) -> Iterator[tuple[int, Exchange]]:
    """Yield each record's number and exchange.

    Args:
        count: The number of responses in a record: 0 to predict, 1 to imitate, or 2 to compare.

    Raises:
        UserError: If the columns are missing or ambiguous, or a message is malformed.
    """
    is_named = cfg.TEXT.PROMPT_COLUMN or cfg.TEXT.RESPONSE_COLUMN
    whole = None if is_named or count == 2 else table.find(*CONVERSATIONS)
    prompt, responses = ([], [[whole]]) if whole else _columns(cfg, table, count)
    system, tools = table.find("system", "system_prompt"), table.find("tools")
    for number, record in table.rows():
        place = table.place(number)
        if whole:
            answers: list[Turns] = [_messages(_parsed(record.get(whole), place), place)]
        else:
            answers = [_turns(table, number, record, columns) for columns in responses]
        asked = _turns(table, number, record, prompt) if prompt else []
        if not prompt and isinstance(answers[0], str):
            # Each response is a whole dialogue as text, and the prompt is what they share.
            asked = shared_start(answers)
            answers = [answer[len(asked) :] for answer in answers]
        if system and record.get(system):
            asked = _with_system(cfg, table.text(number, record, system), asked)
        offered = _parsed(record[tools], place) if tools and record.get(tools) else None
        yield number, Exchange(asked, answers, offered)


def _columns(cfg: CfgNode, table: Table, count: int) -> tuple[list[str], list[list[str]]]:
    prompt, key = prompt_columns(cfg, table), "TEXT.RESPONSE_COLUMN"
    if count == 2:
        rivals = table.pick(cfg.TEXT.RESPONSE_COLUMN or ("chosen", "rejected"), (), key)
        if len(rivals) != 2:
            raise UserError(f"{key} must name two columns: the chosen and the rejected response.")
        return prompt, [[column] for column in rivals]
    response = table.pick(cfg.TEXT.RESPONSE_COLUMN, RESPONSES, key) if count else []
    prompt = prompt or only_other(table, response, "PROMPT_COLUMN", "prompt")
    if not count:
        return prompt, []
    if set(prompt) & set(response):
        raise UserError(f"{table.name}: set TEXT.PROMPT_COLUMN and {key} to different columns.")
    return prompt, [response or only_other(table, prompt, "RESPONSE_COLUMN", "response")]


def _with_system(cfg: CfgNode, text: str, prompt: Turns) -> Turns:
    if isinstance(prompt, str) and not cfg.TEXT.CHAT:
        return f"{text}\n\n{prompt}"
    return as_messages(text, "system") + as_messages(prompt, "user")


def _turns(table: Table, number: int, record: Record, columns: list[str]) -> Turns:
    value = record.get(columns[0])
    if isinstance(value, list | Mapping) and len(columns) == 1:
        return _messages([value] if isinstance(value, Mapping) else value, table.place(number))
    return joined(table, number, record, columns)


def _parsed(value: Any, place: str) -> Any:
    """A list may be written as JSON, since a CSV file holds only texts."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise UserError(f"{place}: the messages or tools are not valid JSON ({error}).") from None


def _messages(items: Any, place: str) -> list[Message]:
    """Return OpenAI's or ShareGPT's messages in the form that chat templates take."""
    if not (items and isinstance(items, list) and all(isinstance(m, Mapping) for m in items)):
        raise UserError(f'{place}: give a list of messages, each with a "role" and a "content".')
    messages = []
    for item in items:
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
