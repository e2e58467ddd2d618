"""Applying a chat template, and finding the assistant's turns in the text that it renders.

A turn is found as a model meets it in use. The messages before it are rendered with the generation
prompt, and the turn is what the template adds to that text. A template therefore needs no marks.
"""

from typing import NamedTuple

from toolkit.utils import UserError

from .records import Message
from .tokenizer import Tokenizer

CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
CHATML = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

_CURE = "Set TEXT.CHAT_TEMPLATE to chatml, or to a file with a Jinja template."
# Some templates print today's date. A run's tokens must not depend on the day, so it is fixed, at
# the date that Llama's templates use where they have no clock.
_FIXED_DATE = "{% macro strftime_now(format) %}26 Jul 2024{% endmacro %}"
_QUESTION = "What is asked?"
_ANSWER = "This is answered."


class MarkedText(NamedTuple):
    """A text, and the start and stop of each run of its characters that is scored."""

    text: str
    spans: list[tuple[int, int]]


class ChatTemplate:
    """A tokenizer's chat template.

    Attributes:
        end: The token with which the assistant ends a turn.

    Raises:
        UserError: If there is no template, or it does not show where a turn starts and ends.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        template = tokenizer.state.get("chat_template")
        if not template:
            raise UserError(f"The tokenizer has no chat template, as with a base model. {_CURE}")
        if "strftime_now" in template:
            template = _FIXED_DATE + template
        self._renderer = tokenizer.to_transformers(chat_template=template)
        question = [{"role": "user", "content": _QUESTION}]
        asked = self.prompt(question)
        answered = self._render([*question, {"role": "assistant", "content": _ANSWER}])
        before, _, self._closing = answered.partition(_ANSWER)
        if before.strip() != asked.strip() and asked == self._render(question):
            raise UserError(f"The chat template ignores add_generation_prompt. {_CURE}")
        added = self._renderer.get_added_vocab()
        ends = [token for token in added if token.strip() and token in self._closing]
        if not ends:
            raise UserError(
                "The chat template ends the assistant's turn with no special token, so the model "
                f"could not learn to stop. List its end token in TEXT.ADDED_TOKENS. Or: {_CURE}"
            )
        end = min(ends, key=lambda token: (self._closing.index(token), -len(token)))
        self.end: int = added[end]
        self._after_end = self._closing.partition(end)[2]

    def prompt(self, messages: list[Message], tools: object = None) -> str:
        """Return the text that the model continues to answer `messages`."""
        return self._render(messages, tools, add_generation_prompt=True)

    def _render(self, messages: list[Message], tools: object = None, **options: bool) -> str:
        try:
            return self._renderer.apply_chat_template(messages, tools, tokenize=False, **options)
        except Exception as error:  # A template may raise anything, often on purpose.
            raise UserError(f"The chat template refuses the messages: {error}") from None

    def mark(self, messages: list[Message], first: int, tools: object = None) -> list[MarkedText]:
        """Render a conversation, and mark the assistant's turns from the message `first` on.

        Most conversations give one text. Some templates render a turn differently once another
        follows, as when they move the system message or drop the reasoning. Such a turn gets a text
        of its own, so that every turn is scored in the context that it has in use.

        Raises:
            UserError: If no turn is scored, or the template leaves out or changes a message.
        """
        texts: list[MarkedText] = []
        for index in reversed(range(max(first, 1), len(messages))):
            if messages[index]["role"] != "assistant" or messages[index].get("weight") == 0:
                continue
            text, (start, stop) = self._last_turn(messages[: index + 1], tools)
            if not texts or not texts[0].text.startswith(text[:stop]):
                texts.insert(0, MarkedText(text, []))
            texts[0].spans.insert(0, (start, stop))
        if not texts:
            raise UserError(
                "No turn of the assistant follows a prompt. Add one, or delete the row."
            )
        return texts

    def _last_turn(self, messages: list[Message], tools: object) -> tuple[str, tuple[int, int]]:
        """Return the text, and the span of its last turn, checked against the messages."""
        asked = self.prompt(messages[:-1], tools)
        text = self._render(messages, tools)
        if not text.startswith(asked):
            raise UserError(
                "The chat template's generation prompt is not how it starts the assistant's turn, "
                f"so that turn cannot be found. {_CURE}"
            )
        # A call of a tool may end in another token than an answer does.
        is_usual = text.endswith(self._closing)
        stop = len(text) - len(self._after_end) if is_usual else len(text.rstrip())
        *earlier, answer = messages
        expected = [(each["content"], asked) for each in earlier if each["role"] != "assistant"]
        tool_calls = answer.get("tool_calls", ())
        calls = [call.get("function", call).get("name", "") for call in tool_calls]
        expected += [(part, text[len(asked) : stop]) for part in (answer["content"], *calls)]
        for part, place in expected:
            if part not in place and "".join(part.split()) not in "".join(place.split()):
                raise UserError(f"The chat template leaves out or changes {part[:60]!r}. {_CURE}")
        return text, (len(asked), stop)
