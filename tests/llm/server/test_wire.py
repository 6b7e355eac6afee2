"""Reasoning and tool calls in each family's form, as each API's official client receives them."""

import json

import openai
import pytest

from fucina.llm.server.routes.chat import ChatRequest
from fucina.llm.text.channels import Call, Reasoning, Text
from tests.llm.server.rig import HELLO, Puppet, serving
from tests.llm.text.dialects import FAMILIES, FORECAST, TOOLS, WEATHER

DECLARED = [tool.declaration() for tool in TOOLS]
FLAT = [{"type": "function", **tool["function"]} for tool in DECLARED]
BLOCKS = [{"name": tool.name, "input_schema": tool.parameters} for tool in TOOLS]
THINKING = {"type": "enabled", "budget_tokens": 1024}


def by_chat(server, name, stream, forced):
    request = {"model": name, "messages": HELLO, "tools": DECLARED}
    request["tool_choice"] = "required" if forced else "auto"
    if stream:
        with server.openai.chat.completions.stream(**request) as events:
            completion = events.get_final_completion()
    else:
        completion = server.openai.chat.completions.create(**request)
    message = completion.choices[0].message
    assert (completion.choices[0].finish_reason == "tool_calls") == bool(message.tool_calls)
    if thought := getattr(message, "reasoning_content", None):
        yield Reasoning(thought)
    if message.content:
        yield Text(message.content)
    for call in message.tool_calls or ():
        yield Call(call.function.name, json.loads(call.function.arguments), call.id)


def by_responses(server, name, stream, forced):
    request = {"model": name, "input": HELLO, "tools": FLAT}
    request["tool_choice"] = "required" if forced else "auto"
    if stream:
        events = list(server.openai.responses.create(**request, stream=True))
        output = events[-1].response.output
        assert [e.item for e in events if e.type == "response.output_item.done"] == output
        for index, item in enumerate(output):
            deltas = [e.delta for e in events if "delta" in e.type and e.output_index == index]
            assert "".join(deltas) == (getattr(item, "arguments", None) or item.content[0].text)
    else:
        output = server.openai.responses.create(**request).output
    for item in output:
        if item.type == "function_call":
            yield Call(item.name, json.loads(item.arguments), item.call_id)
        else:
            yield {"reasoning": Reasoning, "message": Text}[item.type](item.content[0].text)


def by_messages(server, name, stream, forced):
    request = {"model": name, "messages": HELLO, "tools": BLOCKS, "max_tokens": 1000}
    request |= {"thinking": THINKING, "tool_choice": {"type": "any" if forced else "auto"}}
    if stream:
        with server.anthropic.messages.stream(**request) as events:
            message = events.get_final_message()
    else:
        message = server.anthropic.messages.create(**request)
    assert (message.stop_reason == "tool_use") == (message.content[-1].type == "tool_use")
    for block in message.content:
        if block.type == "tool_use":
            yield Call(block.name, block.input, block.id)
        else:
            yield Reasoning(block.thinking) if block.type == "thinking" else Text(block.text)


APIS = pytest.mark.parametrize("ask", [by_chat, by_responses, by_messages])


@APIS
@pytest.mark.parametrize("name", FAMILIES)
def test_calls_and_reasoning_arrive(staged, ask, name):
    family = FAMILIES[name]
    for stream in (False, True):
        staged.puppets[name].say(family.reply)
        events = list(ask(staged, name, stream, forced=stream))
        assert events == family.events
        ids = [event.id for event in events if isinstance(event, Call)]
        assert len(set(ids)) == len(ids)


@APIS
@pytest.mark.parametrize("stream", [False, True])
def test_text_between_reasoning_and_a_call(staged, ask, stream):
    text = "One\u2028moment 🦙"
    staged.puppets["hermes"].say(f"<think>Hm.</think>{text}\n{FAMILIES['untaught'].reply}")
    assert list(ask(staged, "hermes", stream, False)) == [Reasoning("Hm."), Text(text), FORECAST]


def test_each_api_gives_the_model_the_same_history(staged):
    puppet, arguments = staged.puppets["hermes"], FORECAST.arguments_text
    request, prompts = {"model": "hermes"}, []
    puppet.say("Rain.")

    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        *HELLO,
        {"role": "assistant", "content": "Wait.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Wet"},
    ]
    staged.openai.chat.completions.create(**request, messages=messages)
    prompts += puppet.prompts

    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "x"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "1", "name": "weather", "arguments": arguments},
        {"type": "function_call_output", "call_id": "1", "output": "Wet"},
    ]
    staged.openai.responses.create(**request, instructions="Be brief.", input=items)
    prompts += puppet.prompts

    use = {"type": "tool_use", "id": "1", "name": "weather", "input": FORECAST.arguments}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "Wet"}
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=12345;"},
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
    ]
    messages = [
        *HELLO,
        {"role": "assistant", "content": [{"type": "text", "text": "Wait."}, use]},
        {"role": "user", "content": [result]},
    ]
    staged.anthropic.beta.messages.create(
        **request, system=system, messages=messages, max_tokens=9, thinking={"type": "adaptive"}
    )
    prompts += puppet.prompts

    expected = (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n"
        f"<|im_start|>assistant\nWait.{FAMILIES['untaught'].reply}<|im_end|>\n"
        "<|im_start|>tool\nWet<|im_end|>\n<|im_start|>assistant\n"
    )
    assert prompts == [expected] * 3


def test_only_a_result_is_named_after_its_tool_even_if_calls_have_no_ids():
    messages = [
        {"role": "assistant", "tool_calls": [{"function": {"name": "clock"}}]},
        {"role": "tool", "content": "Noon"},
        {"role": "user", "content": "Thanks", "name": "Ada"},
    ]
    conversation = ChatRequest(messages=messages).conversation()
    assert [message.get("name") for message in conversation.messages] == [None, "clock", "Ada"]


def test_a_coding_agents_tools_come_back_under_its_own_names(staged):
    tools = [
        {"type": "custom", "name": "apply_patch", "format": {"type": "text"}},
        {"type": "namespace", "name": "mcp", "description": "", "tools": FLAT[1:]},
        {"type": "web_search"},
    ]
    staged.puppets["hermes"].say(
        '<tool_call>{"name": "apply_patch", "arguments": {"input": "+a\\n"}}</tool_call>'
        '<tool_call>{"name": "mcp.clock", "arguments": {}}</tool_call>'
    )
    request = {"model": "hermes", "tools": tools, "store": False, "prompt_cache_key": "k"}
    with staged.openai.responses.stream(**request, input="Fix it") as stream:
        response = stream.get_final_response()
    patch, clock = response.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", "+a\n")
    assert (clock.namespace, clock.name) == ("mcp", "clock")
    assert [tool.type for tool in response.tools] == ["custom", "namespace"]

    done = {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done"}
    staged.puppets["hermes"].say("Fixed.")
    staged.openai.responses.create(**request, input=[*HELLO, patch, clock, done])
    (prompt,) = staged.puppets["hermes"].prompts
    assert '{"name": "apply_patch", "arguments": {"input": "+a\\n"}}' in prompt
    assert '{"name": "mcp.clock", "arguments": {}}' in prompt
    with pytest.raises(openai.BadRequestError, match="not kept"):
        staged.openai.responses.create(**request, input="More", previous_response_id=response.id)


def test_a_reference_stands_for_an_item_of_an_earlier_response(staged):
    puppet, create = staged.puppets["hermes"], staged.openai.responses.create
    puppet.say(f"<think>Hm.</think>Wait.\n{FAMILIES['untaught'].reply}")
    output = create(model="hermes", input=HELLO, tools=FLAT).output
    done = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "Wet"}
    prompts = []
    for items in (output, [{"type": "item_reference", "id": item.id} for item in output]):
        create(model="hermes", input=[*HELLO, *items, done], max_output_tokens=0)
        prompts += puppet.prompts
    assert prompts[0] == prompts[1]
    assert f"Wait.{FAMILIES['untaught'].reply}" in prompts[1]
    with pytest.raises(openai.NotFoundError, match=r"input\[0\]: That item is not kept"):
        create(model="hermes", input=[{"type": "item_reference", "id": "msg_0"}])


def test_tool_choice(staged):
    puppet, family = staged.puppets["granite"], FAMILIES["granite"]

    def ask(**options):
        create = staged.openai.chat.completions.create
        return create(model="granite", messages=HELLO, tools=DECLARED, **options).choices[0]

    named = ask(tool_choice={"type": "function", "function": {"name": "clock"}})
    assert [call.function.name for call in named.message.tool_calls] == ["clock"]
    puppet.say(family.reply)
    assert len(ask(parallel_tool_calls=False).message.tool_calls) == 1
    assert WEATHER.description in puppet.prompts[0]
    puppet.say(family.reply)
    assert ask(tool_choice="none").message.tool_calls is None
    assert WEATHER.description not in puppet.prompts[0]
    puppet.say(family.reply)
    cut = ask(max_tokens=20)
    assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)
    assert family.reply.startswith(cut.message.content)


def test_a_schema_in_each_api(staged):
    schema, client = {"enum": [{"a": [1, "é"]}]}, staged.openai
    wanted = {"type": "json_schema", "schema": schema}
    request = {"model": "untaught", "messages": HELLO, "max_tokens": 99}
    texts = [
        client.responses.create(model="untaught", input="Hi", text={"format": wanted}).output_text,
        staged.anthropic.messages.create(**request, output_config={"format": wanted})
        .content[0]
        .text,
    ]
    assert [json.loads(text) for text in texts] == schema["enum"] * 2
    request |= {"response_format": {"type": "json_object"}, "max_tokens": 1}
    assert client.chat.completions.create(**request).choices[0].message.content == "{"


def test_effort_and_keywords_reach_the_template(staged):
    def prompt(name, **options):
        staged.openai.chat.completions.create(model=name, messages=HELLO, max_tokens=0, **options)
        return staged.puppets[name].prompts[0]

    assert "Reasoning: medium" in prompt("harmony")
    assert "Reasoning: high" in prompt("harmony", reasoning_effort="xhigh")
    assert not prompt("hermes", reasoning_effort="low").endswith("</think>\n\n")
    assert prompt("hermes", reasoning_effort="none").endswith("</think>\n\n")
    keywords = {"chat_template_kwargs": {"enable_thinking": False}}
    assert prompt("hermes", reasoning_effort="low", extra_body=keywords).endswith("</think>\n\n")


def test_reasoning_is_counted_and_shown_to_anthropics_client_only_if_asked(staged):
    request = {"model": "qwen-xml", "messages": HELLO, "max_tokens": 99}
    staged.puppets["qwen-xml"].say("Hmm.</think>Yes")
    usage = staged.openai.chat.completions.create(**request).usage
    assert (usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens) == (8, 4)
    staged.puppets["qwen-xml"].say("Hmm.</think>Yes")
    assert [block.type for block in staged.anthropic.messages.create(**request).content] == ["text"]


def test_sampling_comes_from_the_request_then_the_flag_then_the_model():
    shipped = {"temp": 0.25, "top_k": 3, "top_p": 0.25}
    puppet = Puppet(metadata={f"general.sampling.{key}": v for key, v in shipped.items()})
    request = {"messages": HELLO, "input": "Hi", "max_tokens": 1, "temperature": 0, "top_k": None}
    with serving({"tiny": puppet}, defaults={"temperature": 0.5, "top_k": 5}) as server:
        for path in ("chat/completions", "completions", "responses", "messages"):
            prompt = {"prompt": "Hi"} if path == "completions" else {}
            server.http.post(f"/v1/{path}", json=request | prompt).raise_for_status()
            (used,) = puppet.samplings
            assert (used.temperature, used.top_k, used.top_p) == (0, 5, 0.25)
