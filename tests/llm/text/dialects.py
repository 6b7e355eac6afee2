"""Small templates in the manner of each family's, and what a model of that family would write."""

import functools
from dataclasses import dataclass

import numpy as np
import tokenizers

from fucina.llm.text import Tokenizer, keys
from fucina.llm.text.calls import Tool
from fucina.llm.text.channels import Call, Reasoning, joined

WEATHER = Tool(
    "weather",
    {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "days": {"$ref": "#/$defs/days"},
            "unit": {"enum": ["C", "F"]},
        },
        "required": ["city"],
        "additionalProperties": False,
        "$defs": {"days": {"type": "integer", "minimum": 1, "maximum": 7}},
    },
    "The forecast.",
)
CLOCK = Tool("clock", {"type": "object", "properties": {}, "additionalProperties": False})
TOOLS = (WEATHER, CLOCK)
FORECAST, TIME = Call("weather", {"city": "Zürich", "days": 2}), Call("clock", {})

VOCABULARY = 288

_ARGUMENTS = '{"city": "Zürich", "days": 2}'
_CHATML = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}CALL{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
)
_CHATML_CONTROLS = ("<|im_end|>", "<|im_start|>")


@dataclass(frozen=True)
class Family:
    controls: tuple  # The first ends a reply.
    template: str
    reply: str
    events: list

    @functools.cached_property
    def metadata(self):
        """Every byte is a token, and so are a few words."""
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        merges = ["t h", "th e", '" :', "} }", "< /"]
        tokens = [*alphabet, *(merge.replace(" ", "") for merge in merges)]
        tokens += [f"~{n}" for n in range(VOCABULARY - len(tokens) - len(self.controls))]
        types = [1] * len(tokens) + [3] * len(self.controls)
        return {
            keys.MODEL: keys.BYTE_LEVEL,
            keys.TOKENS: [*tokens, *self.controls],
            keys.TOKEN_TYPES: np.array(types),
            keys.MERGES: merges,
            keys.NAMED_IDS["eos_token"]: len(tokens),
            keys.CHAT_TEMPLATE: self.template,
        }

    @functools.cached_property
    def tokenizer(self):
        return Tokenizer(self.metadata)


FAMILIES = {
    "hermes": Family(
        _CHATML_CONTROLS,
        _CHATML.replace("CALL", "<tool_call>\n{{ c.function | tojson }}\n</tool_call>").replace(
            "OPENING", "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
        ),
        "<think>\nLook it up.\n</think>\n\n<tool_call>\n"
        f'{{"name": "weather", "arguments": {_ARGUMENTS}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
        [Reasoning("Look it up."), FORECAST, TIME],
    ),
    "qwen-xml": Family(
        (*_CHATML_CONTROLS, "<tool_call>", "</tool_call>", "</think>"),
        _CHATML.replace(
            "CALL",
            "<tool_call>\n<function={{ c.function.name }}>\n"
            "{% for k, v in c.function.arguments | items %}<parameter={{ k }}>\n{{ v }}\n"
            "</parameter>\n{% endfor %}</function>\n</tool_call>",
        ).replace("OPENING", "<think>\n"),
        "Look it up.\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\nZürich\n"
        "</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=clock>\n</function>\n</tool_call>",
        [Reasoning("Look it up."), FORECAST, TIME],
    ),
    "granite": Family(
        ("<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"),
        "{% if tools %}Begin with <|tool_call|>: {{ tools | tojson }}{% endif %}"
        "{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}"
        "<|end_of_text|>{% endfor %}<|start_of_role|>assistant<|end_of_role|>",
        f'<|tool_call|>[{{"name": "weather", "arguments": {_ARGUMENTS}}}, '
        '{"name": "clock", "arguments": {}}]',
        [FORECAST, TIME],
    ),
    "llama3": Family(
        ("<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"),
        "{{ tools | tojson }}{% for m in messages %}<|start_header_id|>"
        "{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>{{ m.content }}"
        "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call at once') }}{% endif %}"
        "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}<|eot_id|>{% endfor %}"
        "<|start_header_id|>assistant<|end_header_id|>",
        f'{{"name": "weather", "parameters": {_ARGUMENTS}}}',
        [FORECAST],
    ),
    "harmony": Family(
        (
            *("<|return|>", "<|call|>", "<|start|>", "<|end|>"),
            *("<|channel|>", "<|message|>", "<|constrain|>"),
        ),
        "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}"
        "{{ tools | tojson }}<|end|>"
        "{% for m in messages if m == messages[0] or m.role != 'system' %}"
        "<|start|>{{ m.role }}<|channel|>final<|message|>{{ m.content }}"
        "{{ m.tool_calls[0].function | tojson if m.tool_calls }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
        "<|channel|>analysis<|message|>Look it up.<|end|><|start|>assistant<|channel|>commentary "
        f"to=functions.weather <|constrain|>json<|message|>{_ARGUMENTS}",
        [Reasoning("Look it up."), FORECAST],
    ),
    "gemma": Family(
        ("<turn|>", "<|turn>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
        "{{ tools | tojson }}{% for m in messages %}<|turn>{{ m.role }}\n"
        "{% if m.thinking %}<|channel>thought\n{{ m.thinking }}<channel|>{% endif %}"
        "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}"
        "{{ c.function.arguments | tojson }}<tool_call|>{% endfor %}{{ m.content }}<turn|>"
        "{% endfor %}{% if add_generation_prompt %}<|turn>model\n{% endif %}",
        '<|channel>thought\nLook it up.<channel|><|tool_call>call:weather{city:<|"|>Zürich<|"|>,'
        "days:2}<tool_call|><|tool_call>call:clock{}<tool_call|>",
        [Reasoning("Look it up."), FORECAST, TIME],
    ),
    "untaught": Family(
        _CHATML_CONTROLS,
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
        f'<tool_call>\n{{"name": "weather", "arguments": {_ARGUMENTS}}}\n</tool_call>',
        [FORECAST],
    ),
}


def read(reader, pieces):
    return joined([event for piece in pieces for event in reader.push(piece)] + reader.finish())
