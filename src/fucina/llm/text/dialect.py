"""How one model converses: what its template can take, and how its replies are to be read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from json import dumps
from typing import Any

from fucina.errors import FucinaError, InputError
from fucina.llm.text.calls import (
    GEMMA,
    GRANITE,
    HARMONY,
    HERMES,
    QWEN_XML,
    CallReader,
    Form,
    Tool,
    form_of,
    write_calls,
)
from fucina.llm.text.channels import (
    Call,
    HarmonyReader,
    PlainReader,
    Reader,
    ThinkReader,
)
from fucina.llm.text.tokenizer import Tokenizer

Message = dict[str, Any]

_TOOL_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write:
<tool_call>
{{"name": "its name", "arguments": {{...}}}}
</tool_call>
Its result comes back between <tool_response> and </tool_response>."""
_NO_PARAMETERS = {"type": "object", "properties": {}}
_ASKED = {"role": "user", "content": "Call it."}


class Dialect:
    """It learns what a template can take by rendering small conversations with it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._chat = tokenizer, tokenizer._chat
        source = self._chat.template + self._chat.tool_template
        form = form_of(source)
        self._taught = form is not None and self._writes(form)
        self.form = form if form and self._taught else HERMES
        """A model whose template teaches no form that we can read is told to use this one."""
        self.thinks = self.form.thought.opening in source or self.form.thought.closing in source

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        arguments: Mapping[str, Any] | None = None,
        continued: bool = False,
    ) -> str:
        """Return the text to encode for a conversation as APIs give it, with text for content.

        `continued` leaves the last message open, for the model to go on with.
        """
        declared = [tool.declaration() for tool in tools]
        variables = {**(arguments or {}), "add_generation_prompt": not continued}
        if declared and self._taught:
            variables["tools"] = declared
        elif declared:
            listed = "\n".join(dumps(tool["function"], ensure_ascii=False) for tool in declared)
            instructions = {"role": "system", "content": _TOOL_INSTRUCTIONS.format(tools=listed)}
            first = next((i for i, m in enumerate(messages) if not _instructs(m)), len(messages))
            messages = [*messages[:first], instructions, *messages[first:]]
        if self.form.wordless:
            messages = [_wordless(m) if m.get("tool_calls") else m for m in messages]
        if self.form.single:
            messages = list(_one_call_each(messages))
        messages = self._with_known_roles(messages)
        if self._alternates:
            messages = _alternating(messages)
        try:
            return self._chat.render(messages, variables, continued)
        except InputError:
            if not (tools and self._taught):
                raise
        variables["tools"] = [self._showable(tool).declaration() for tool in tools]
        return self._chat.render(messages, variables, continued)

    def opens_reasoning(self, prompt: Sequence[int]) -> bool:
        return self._tokenizer.decode(prompt[-16:]).rstrip().endswith(self.form.thought.head)

    def reader(
        self, prompt: Sequence[int], tools: Sequence[Tool] = (), continued: bool = False
    ) -> Reader:
        """Return a reader for the reply to a conversation, which `prompt` is the ids of."""
        if self.form is HARMONY:
            return HarmonyReader(continued)
        answer = CallReader(self.form, tools) if tools else PlainReader()
        opened = self.opens_reasoning(prompt)
        if opened or (self.thinks and not continued):
            return ThinkReader(answer, self.form.thought, opened)
        return answer

    def _showable(self, tool: Tool) -> Tool:
        """Templates that restate a schema fail on some. Those go in the description, as JSON."""
        if self._try([_ASKED], tools=[tool.declaration()]):
            return tool
        schema = dumps(tool.parameters, ensure_ascii=False)
        described = f"{tool.description} Its arguments follow this JSON Schema: {schema}"
        return replace(tool, parameters=_NO_PARAMETERS, description=described.lstrip())

    def _with_known_roles(self, messages: Sequence[Message]) -> list[Message]:
        """Recast what the template has no role for, and join it to neighbours of its new role."""
        known: list[Message] = []
        was_recast = False
        for index, message in enumerate(messages):
            leading = index == 0 or (known[-1]["role"] == "system" and len(known) == 1)
            recast = self._recast(message, leading)
            message = recast or message
            joins = (recast or was_recast) and known and known[-1]["role"] == message["role"]
            if joins and message["role"] in ("system", "user"):
                message = _joined(known.pop(), message)
            known.append(message)
            was_recast = recast is not None
        return known

    def _recast(self, message: Message, leading: bool) -> Message | None:
        role, content = message["role"], message["content"]
        if _instructs(message):
            taken = self._takes_system if leading else self._takes_late_system
            return {"role": "system" if taken else "user", "content": content}
        if role == "tool" and not self._taught:
            return {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        if role == "tool" and self.form is GRANITE:
            return {**message, "role": "tool_response"}
        if message.get("tool_calls") and not self._taught:
            calls = write_calls(HERMES, [Call(**c["function"]) for c in message["tool_calls"]])
            return {**message, "content": f"{content}\n{calls}".lstrip(), "tool_calls": None}
        return None

    @cached_property
    def _takes_system(self) -> bool:
        return self._keeps("system", "user")

    @cached_property
    def _takes_late_system(self) -> bool:
        return self._keeps("system", "user", "assistant", "system", "user")

    @cached_property
    def _alternates(self) -> bool:
        return self._keeps("user") and not self._keeps("user", "user")

    def _keeps(self, *roles: str) -> bool:
        """Some templates refuse a message that they have no place for, and some drop it."""
        probe = [{"role": role, "content": f"Message {n}."} for n, role in enumerate(roles)]
        text = self._try(probe)
        return all(message["content"] in text for message in probe)

    def _writes(self, form: Form) -> bool:
        """Many forms share `<tool_call>`, so try to read what the template puts in it."""
        if form not in (HERMES, QWEN_XML, GEMMA):
            return True
        tool, call = Tool("probe", _NO_PARAMETERS), Call("probe", {"a": "b"})
        called = {"role": "assistant", "content": "", "tool_calls": [call.in_message()]}
        text = self._try([_ASKED, called], tools=[tool.declaration()])
        return call in CallReader(form, [tool]).push(text.rpartition(_ASKED["content"])[2])

    def _try(self, messages: Sequence[Message], **arguments: Any) -> str:
        try:
            return self._chat.render(messages, arguments)
        except FucinaError:
            return ""


def _instructs(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def _joined(first: Message, second: Message) -> Message:
    content = "\n\n".join(filter(None, (first["content"], second["content"])))
    return {**second, "content": content}


def _alternating(messages: Sequence[Message]) -> list[Message]:
    """Have the user speak first, and then each side in turn."""
    turns: list[Message] = []
    for message in messages:
        role, last = message["role"], turns[-1]["role"] if turns else "system"
        if role == last and role in ("user", "assistant") and not turns[-1].get("tool_calls"):
            message = _joined(turns.pop(), message)
        elif role == "assistant" and last == "system":
            turns.append({"role": "user", "content": ""})
        turns.append(message)
    return turns


def _wordless(message: Message) -> Message:
    """Make what was said before a call a part of its reasoning."""
    thought = "\n\n".join(filter(None, (message.get("reasoning_content"), message["content"])))
    return {**message, "reasoning_content": thought or None, "content": ""}


def _one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
    """Give each call a message of its own, just before its result."""
    waiting: list[Message] = []
    for message in messages:
        if message["role"] == "tool" and waiting:
            ids = [later["tool_calls"][0].get("id") for later in waiting]
            answered = message.get("tool_call_id")
            yield waiting.pop(ids.index(answered) if answered in ids else 0)
        else:
            yield from waiting
            waiting = []
        if not (calls := message.get("tool_calls")):
            yield message
            continue
        waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
        waiting[0] = {**message, "tool_calls": calls[:1]}
    yield from waiting
