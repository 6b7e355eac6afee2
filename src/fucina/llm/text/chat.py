"""Turn chat messages into a prompt in which only the template's control tokens count.

Control tokens are found in the text before it is normalised. So wherever the caller's strings
spell one, a guard goes in after its first character, and the normaliser takes the guard out again.
The spelling is then encoded as any other text would be in that place.
"""

import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from fucina.errors import InputError, UnsupportedError
from fucina.llm.text import keys
from fucina.llm.text.calls import form_of, write_calls
from fucina.llm.text.channels import Call

MAX_NESTING = 64

_ROLE = re.compile(r"[\w -]{1,64}")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

Message = Mapping[str, Any]


class ChatFormat:
    """A model's chat templates, with the tokens that they may write."""

    def __init__(
        self, metadata: keys.Metadata, named_tokens: Mapping[str, str], controls: Mapping[str, int]
    ) -> None:
        self.template = keys.scalar(metadata, keys.CHAT_TEMPLATE, "")
        self.tool_template = keys.scalar(metadata, f"{keys.CHAT_TEMPLATE}.tool_use", "")
        self._named_tokens = named_tokens
        self.controls = controls
        # Random, so that no text holds it; digits, so that `tojson` and `upper` leave it whole.
        self.guard = str(int.from_bytes(os.urandom(16)) | 1 << 127)

    def render(
        self, messages: Sequence[Message], arguments: Mapping[str, Any], continued: bool = False
    ) -> str:
        """Return the prompt, with its guards. If `continued`, it ends inside the last message."""
        from fucina.llm.text.template import render

        source = (arguments.get("tools") is not None and self.tool_template) or self.template
        if not source:
            raise UnsupportedError(
                "The model has no chat template, so it takes no messages. "
                "Give it plain text (--raw), or use its instruct version."
            )
        if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
            raise InputError(
                'Messages must be a list with at least one {"role": ..., "content": ...}, '
                f"not {reprlib.repr(messages)}."
            )
        checked = [checked_message(message, index) for index, message in enumerate(messages)]
        variables = self._guarded({**arguments, "messages": checked}, MAX_NESTING)
        # Granite's template teaches calls but can't write them. Their opening token gets no guard.
        if "tool_calls" not in source and (form := form_of(source)):
            for index, message in enumerate(variables["messages"]):
                if calls := message.pop("tool_calls", None):
                    written = write_calls(form, _calls_of(calls, index))
                    message["content"] = message.get("content", "") + written
        end = self.guard[::-1]  # A mark that no text holds either.
        if continued:
            last = variables["messages"][-1]
            last["content"] = last.get("content", "") + end
        text = render(source, {"tools": None, "documents": None, **self._named_tokens, **variables})
        if continued and end not in text:
            raise InputError("The chat template drops the last message, so it can't be continued.")
        return text[: text.rindex(end)] if continued else text

    def _guarded(self, value: Any, depth: int) -> Any:
        if isinstance(value, str):
            return self._guard_text(value)
        if depth == 0:
            raise InputError(f"Messages and tools may nest at most {MAX_NESTING} levels deep.")
        if isinstance(value, Mapping):
            return {
                self._guarded(key, depth - 1): self._guarded(item, depth - 1)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._guarded(item, depth - 1) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        raise InputError(
            f"Messages and template arguments hold JSON values, not {type(value).__name__}."
        )

    def _guard_text(self, text: str) -> str:
        # A token's beginning at the end of the text counts too, since a template may trim the
        # text, and set beside it another that holds the rest.
        end = len(text.rstrip())
        cuts = [
            match.start() + 1
            for match in self._openings.finditer(text)
            if self._spells_control(text, match.start(), end)
        ]
        return self.guard.join(text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))

    def _spells_control(self, text: str, start: int, end: int) -> bool:
        for stop in range(start + 1, len(text) + 1):
            if (beginning := text[start:stop]) not in self._beginnings:
                return False
            if stop >= end or beginning in self.controls:
                return True
        return False

    @cached_property
    def _beginnings(self) -> set[str]:
        return {text[:stop] for text in self.controls for stop in range(1, len(text) + 1)}

    @cached_property
    def _openings(self) -> re.Pattern[str]:
        first = sorted({re.escape(text[0]) for text in self.controls})
        return re.compile("|".join(first) or "(?!)")


def checked_message(message: object, index: int) -> dict[str, Any]:
    """Return a message in the form that templates expect."""
    if not isinstance(message, Mapping):
        raise InputError(
            f'messages[{index}] must be {{"role": ..., "content": ...}}, '
            f"not {reprlib.repr(message)}."
        )
    role = message.get("role")
    if not isinstance(role, str) or not _ROLE.fullmatch(role):
        raise InputError(
            f'messages[{index}] needs a role such as "user" or "assistant", '
            f"not {reprlib.repr(role)}."
        )
    # APIs send null for what is absent, and a template would print it as "None".
    checked = {field: value for field, value in message.items() if value is not None}
    if "content" in checked or not checked.get("tool_calls"):
        checked["content"] = _text_of(message.get("content"), index)
    for field in _REASONING_FIELDS:  # Templates read it under either of the first two names.
        if (reasoning := message.get(field)) is not None:
            return {"thinking": reasoning, **checked, "reasoning_content": reasoning}
    return checked


def _calls_of(calls: object, index: int) -> list[Call]:
    checked = []
    for call in calls if isinstance(calls, list) else [calls]:
        match call.get("function", call) if isinstance(call, dict) else call:
            case {"name": str(name), "arguments": dict(arguments)}:
                checked.append(Call(name, arguments))
            case _:
                raise InputError(
                    f"A tool call in messages[{index}] needs a name, and an object of arguments."
                )
    return checked


def _text_of(content: object, index: int) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in content if isinstance(content, list | tuple) else [content]:
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case _:
                raise InputError(
                    f"The content of messages[{index}] must be a string or a list of text parts, "
                    f"but holds {reprlib.repr(part)}."
                )
    return "".join(texts)
