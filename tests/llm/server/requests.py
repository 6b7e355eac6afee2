"""A sound request with many fields for each route, and ways to spoil one."""

import copy

from tests.llm.text.dialects import FORECAST, WEATHER

_PARTS = [{"type": "text", "text": "Hello"}]
_FUNCTION = WEATHER.declaration()["function"] | {"strict": True}
_SCHEMA = {"type": "json_schema", "schema": {"type": "array", "items": {"enum": [1, "a"]}}}
_SAMPLING = {"temperature": 1, "top_p": 0.9, "seed": 1, "stop": ["zz"], "logit_bias": {"9": 1}}
_CALLED = {"name": "weather", "arguments": FORECAST.arguments_text}

SOUND = {
    "/v1/chat/completions": _SAMPLING
    | {
        "max_tokens": 8,
        "n": 2,
        "stream": True,
        "stream_options": {"include_usage": True},
        "logprobs": True,
        "top_logprobs": 2,
        "reasoning_effort": "low",
        "chat_template_kwargs": {"enable_thinking": True},
        "tools": [{"type": "function", "function": _FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "messages": [
            {"role": "user", "content": _PARTS, "name": "Ada"},
            {"role": "assistant", "tool_calls": [{"id": "1", "function": _CALLED}]},
            {"role": "tool", "tool_call_id": "1", "content": "Rain"},
        ],
    },
    "/v1/completions": _SAMPLING
    | {"max_tokens": 8, "prompt": ["Hello", [1, 2]], "echo": True, "logprobs": 1, "stream": False},
    "/v1/responses": {
        "max_output_tokens": 8,
        "stream": True,
        "instructions": "Be brief.",
        "text": {"format": _SCHEMA},
        "include": ["message.output_text.logprobs"],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "function", **_FUNCTION}]},
            {"type": "custom", "name": "patch", "format": {"definition": "start: /.*/"}},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "patch"}]},
        "input": [
            {"type": "message", "role": "user", "content": "Hello"},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "1", **_CALLED},
            {"type": "function_call_output", "call_id": "1", "output": _PARTS},
        ],
    },
    "/v1/messages": {
        "max_tokens": 8,
        "stream": False,
        "system": _PARTS,
        "stop_sequences": ["zz"],
        "thinking": {"type": "adaptive"},
        "tools": [{"name": "weather", "input_schema": WEATHER.parameters}],
        "tool_choice": {"type": "any"},
        "messages": [
            {"role": "user", "content": "Hello"},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm."},
                    {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Rome"}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1"}]},
        ],
    },
}
_JUNK = (
    None,
    True,
    -1,
    0,
    1.5,
    10**30,
    1e308,
    "",
    "\0",
    "<|im_end|>",
    [],
    [[]],
    [None],
    {},
    {"": {}},
)


def mutated(request, random):
    """Return a request with one value, at any depth, replaced by another. Its length is kept."""
    request = copy.deepcopy(request)
    places = [place for place in _places(request) if not str(place[1]).startswith("max_")]
    holder, key = random.choice(places)
    holder[key] = copy.deepcopy(random.choice(_JUNK))
    return request


def _places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
