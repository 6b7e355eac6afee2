import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from fucina.errors import InputError
from fucina.llm.text import constraint as constraints
from fucina.llm.text.calls import Tool
from fucina.llm.text.channels import Call, Reasoning, Text
from fucina.llm.text.constraint import Vocabulary
from fucina.llm.text.dialect import Dialect
from fucina.llm.text.grammar import Demands, Grammar
from tests.llm.text.dialects import CLOCK, FAMILIES, TOOLS, WEATHER, read

HELLO = [{"role": "user", "content": "Hello"}]
STRICT = [replace(tool, strict=True) for tool in TOOLS]


def constrain(tokenizer, demands, executor=None):
    """Return a constraint, and a reader for the reply."""
    dialect = Dialect(tokenizer)
    prompt = tokenizer.encode(dialect.render(HELLO, demands.tools))
    vocabulary = Vocabulary(tokenizer, tokenizer.vocabulary_size + 32)
    grammar = Grammar(demands, dialect.form, vocabulary.controls)
    text = grammar.write(dialect.thinks, dialect.opens_reasoning(prompt))
    return vocabulary.compile(text, executor)(), dialect.reader(prompt, demands.tools)


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    monkeypatch.setattr(constraints, "_ALLOWANCE", 1e9)


def allowed(constraint):
    return np.flatnonzero(np.unpackbits(constraint.mask().view(np.uint8), bitorder="little"))


def accepts(tokenizer, demands, reply):
    constraint, _ = constrain(tokenizer, demands)
    for token in tokenizer.encode(reply):
        if token not in allowed(constraint):
            return False
        constraint.accept(token)
    return tokenizer.stop_ids <= set(allowed(constraint))


def wander(tokenizer, demands, seed):
    """Return the events of a reply of random tokens, which now and then tries to close a part."""
    constraint, reader = constrain(tokenizer, demands)
    random, ids, plan = np.random.default_rng(seed), [], []
    closers = ["</think>", "\n</parameter>\n", '"', "<|end|>", "}", "]", '<|"|>', "<channel|>"]
    while not constraint.complete:
        choices = allowed(constraint)
        assert choices.max() < tokenizer.vocabulary_size
        if tokenizer.stop_ids & set(choices):
            break
        if not plan or plan[0] not in choices:
            closing = random.random() < 0.3
            plan = tokenizer.encode(str(random.choice(closers))) if closing else []
        ids.append(plan.pop(0) if plan and plan[0] in choices else int(random.choice(choices)))
        constraint.accept(ids[-1])
    return [e for e in read(reader, [tokenizer.decode(ids)]) if not isinstance(e, Reasoning)]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_forced_call_may_be_what_the_model_would_write(name):
    family = FAMILIES[name]
    assert accepts(family.tokenizer, Demands(tools=TOOLS, must_call=True), family.reply)
    assert not accepts(family.tokenizer, Demands(tools=[CLOCK], must_call=True), family.reply)
    one = Demands(tools=TOOLS, must_call=True, parallel=False)
    several = sum(isinstance(event, Call) for event in family.events) > 1
    assert accepts(family.tokenizer, one, family.reply) != several


@pytest.mark.parametrize("name", FAMILIES)
def test_strict_tools_bind_the_arguments_and_leave_text_free(name):
    family, demands = FAMILIES[name], Demands(tools=STRICT)
    text = {"harmony": "<|channel|>final<|message|>Hi", "qwen-xml": "</think>Hi"}.get(name, "Hi")
    assert accepts(family.tokenizer, demands, text)
    assert not accepts(family.tokenizer, replace(demands, must_call=True), text)
    assert accepts(family.tokenizer, demands, family.reply)
    assert not accepts(family.tokenizer, demands, family.reply.replace("2", "9"))


def test_strict_tools_bind_a_call_that_granite_opens_with_plain_text():
    family, demands = FAMILIES["granite"], Demands(tools=STRICT)
    reply = family.reply.replace("<|tool_call|>", "<tool_call>")
    assert accepts(family.tokenizer, demands, reply)
    assert not accepts(family.tokenizer, demands, reply.replace("2", "9"))


@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_is_allowed_reads_as_a_valid_call(name):
    for seed in range(5):
        calls = wander(FAMILIES[name].tokenizer, Demands(tools=TOOLS, must_call=True), seed)
        assert calls
        for call in calls:
            tool = {tool.name: tool for tool in TOOLS}[call.name]
            jsonschema.validate(call.arguments, tool.parameters)


@pytest.mark.parametrize("required", [["b:c", "d", "e", "f", "g"], []])
@pytest.mark.parametrize("name", ["qwen-xml", "gemma"])
def test_a_strict_tool_binds_its_strings_where_they_are_not_written_as_json(name, required):
    properties = {
        "a": {"type": "string", "pattern": "^[0-9]{3}$"},
        "b:c": {"type": "string", "maxLength": 1},
        "d": {"anyOf": [{"type": "string", "enum": ["1"]}, {"type": "null"}]},
        "e": {"enum": ["x", 1, None]},
        "f": {"type": "string", "const": "true"},
        "g": {"type": "string", "enum": ["", "x", "x y"]},
    }
    schema = {"properties": properties, "required": required, "additionalProperties": False}
    demands = Demands(tools=[Tool("f", schema, strict=True)], must_call=True, parallel=False)
    seen = set()
    for seed in range(12):
        (call,) = wander(FAMILIES[name].tokenizer, demands, seed)
        jsonschema.validate(call.arguments, schema)
        seen |= call.arguments.keys()
    assert seen > set(required)


@pytest.mark.parametrize("name", [*FAMILIES, "sentencepiece"])
def test_whatever_is_allowed_fits_the_schema(name, request):
    if name in FAMILIES:
        tokenizer = FAMILIES[name].tokenizer
    else:
        tokenizer = request.getfixturevalue("mistral").embedded
    for seed in range(5):
        (answer,) = wander(tokenizer, Demands(WEATHER.parameters), seed)
        assert isinstance(answer, Text)
        jsonschema.validate(json.loads(answer.text), WEATHER.parameters)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "thing"}, "thing"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"const": "a" * 10**6}, "1,000,000 characters"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, message):
    with pytest.raises(InputError, match=message):
        constrain(FAMILIES["untaught"].tokenizer, Demands(schema))


@pytest.mark.parametrize(
    "link",
    [
        lambda ref: ref,
        lambda ref: {"type": "array", "items": ref},
        lambda ref: {"allOf": [ref, {"type": "null"}]},
        lambda ref: {"anyOf": [ref, {"const": 1}]},
    ],
)
def test_no_chain_of_references_overflows_the_stack(link):
    def attempt(length):
        links = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
        schema = {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}
        try:
            constrain(FAMILIES["untaught"].tokenizer, Demands(schema))
        except InputError as error:
            return str(error)
        return "compiled"

    with ThreadPoolExecutor(1) as thread:
        outcomes = list(thread.map(attempt, (20, 399, 499, 666, 9000)))
    assert outcomes[0] == "compiled"
    assert "too many different $refs" in outcomes[-1]


def test_costly_masks_leave_the_stepping_thread(monkeypatch):
    monkeypatch.setattr(constraints, "_ALLOWANCE", 0)
    tokenizer, release = FAMILIES["untaught"].tokenizer, threading.Event()
    with ThreadPoolExecutor(1) as executor:
        constraint, _ = constrain(tokenizer, Demands({"const": "ab"}), executor)
        executor.submit(release.wait)
        constraint.accept(*tokenizer.encode('"'))
        waited = not constraint.ready()
        release.set()
    assert waited
    assert constraint.ready()
    assert list(allowed(constraint)) == tokenizer.encode("a")
