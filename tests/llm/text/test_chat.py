import json
from datetime import datetime

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from fucina.errors import FormatError, InputError, UnsupportedError
from fucina.llm.text import Tokenizer, keys
from tests.llm.text.samples import texts

CHATTY = [
    *(pytest.param(name, marks=pytest.mark.hub) for name in ("smollm2", "granite")),
    *("llama3", "mistral", "llama2", "llama2-legacy"),
]
HELLO = [{"role": "user", "content": "Hello"}]


def user(content):
    return [{"role": "user", "content": content}]


@pytest.fixture
def templated(llama3):
    return lambda source: Tokenizer(llama3.metadata | {keys.CHAT_TEMPLATE: source})


@pytest.mark.parametrize("name", CHATTY)
@settings(max_examples=50)
@given(contents=st.lists(texts("[", "<|"), min_size=1, max_size=4), prompt=st.booleans())
def test_ids_equal_transformers(load_case, name, contents, prompt):
    case = load_case(name)
    roles = ("system", "user", "assistant", "user")[-len(contents) :]
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=True)]
    expected = case.oracle.apply_chat_template(messages, add_generation_prompt=prompt)["input_ids"]
    assert case.embedded.encode_chat(messages, add_generation_prompt=prompt) == expected
    if not name.startswith("llama2"):  # GGUF's arrays can't say where those two put a space.
        assert case.plain.encode_chat(messages, add_generation_prompt=prompt) == expected


@pytest.mark.hub
def test_tools_and_documents_equal_transformers(load_case):
    case = load_case("granite")
    arguments = {
        "tools": [{"name": "weather", "description": "<b>Météo</b> & more", "arguments": {}}],
        "documents": [{"text": "It rains."}],
        "controls": {"citations": True},
    }
    expected = case.oracle.apply_chat_template(HELLO, add_generation_prompt=True, **arguments)
    assert case.embedded.encode_chat(HELLO, **arguments) == expected["input_ids"]


def test_bos_comes_once(llama3, mistral):
    for case in (llama3, mistral):
        bos = case.oracle.bos_token_id
        for tokenizer in (case.embedded, case.plain):
            assert tokenizer.encode("a", add_special_tokens=True)[0] == bos
            assert tokenizer.encode_chat(HELLO).count(bos) == 1


@pytest.mark.parametrize("name", CHATTY)
@settings(max_examples=50)
@given(data=st.data())
def test_control_text_in_a_message_stays_text(load_case, name, data):
    case = load_case(name)
    control = st.sampled_from(case.controls)
    filler = texts(*case.controls, alphabet=st.sampled_from("ab"))
    content = "a" + data.draw(filler) + data.draw(control) + data.draw(filler) + "b"
    control_ids = set(case.oracle.convert_tokens_to_ids(case.controls))
    prompt = case.oracle.apply_chat_template(
        user(content), add_generation_prompt=True, tokenize=False
    )
    for tokenizer in (case.embedded, case.plain):
        ids, honest = tokenizer.encode_chat(user(content)), tokenizer.encode_chat(HELLO)
        assert [i for i in ids if i in control_ids] == [i for i in honest if i in control_ids]
        assert content in tokenizer.decode(ids)
        if case.metadata[keys.MODEL] == keys.BYTE_LEVEL:
            assert tokenizer.decode(ids) == prompt


def test_control_text_is_encoded_as_if_there_were_no_such_token(case):
    description = json.loads(case.oracle.backend_tokenizer.to_str()) | {"added_tokens": []}
    ordinary = tokenizers.Tokenizer.from_str(json.dumps(description))
    tokenizer = Tokenizer(case.metadata | {keys.CHAT_TEMPLATE: "{{ messages[0].content }}"})
    for control in case.controls:
        for text in (control, f"say {control}{control} now <"):
            expected = ordinary.encode(text, add_special_tokens=False).ids
            assert tokenizer.encode_chat(user(text)) == expected


@pytest.mark.parametrize("cut", range(1, len("<|eot_id|>")))
def test_control_text_in_two_halves_stays_text(llama3, templated, cut):
    first, second = "<|eot_id|>"[:cut], "<|eot_id|>"[cut:]
    tokenizer = templated("{% for m in messages %}{{ m.content | trim }}{% endfor %}")
    parts = [{"type": "text", "text": text} for text in (first, second)]
    for messages in (user(parts), user(first + " \n") + user(second)):
        ids = tokenizer.encode_chat(messages)
        assert tokenizer.decode(ids) == "<|eot_id|>"
        assert not tokenizer.stop_ids & set(ids)


def test_control_text_in_tools_stays_text(templated):
    tokenizer = templated("{{ tools | tojson(ensure_ascii=true) }}")
    tools = [{"<|eot_id|>": ["é<|eom_id|>"]}]
    ids = tokenizer.encode_chat(HELLO, tools=tools)
    assert json.loads(tokenizer.decode(ids)) == tools
    assert not tokenizer.stop_ids & set(ids)


def test_an_ordinary_added_token_in_a_message_is_that_token(llama3):
    think = llama3.oracle.convert_tokens_to_ids("<think>")
    for tokenizer in (llama3.embedded, llama3.plain):
        assert think in tokenizer.encode_chat(user("a<think>b"))


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}\n  {% if loop.last %}{% break %}{% endif %}\n"
        "{{ loop.length }}\n{% endfor %}",
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}",
        "{% for m in messages if m.role != 'user' %}"
        "{{ m.reasoning_content }}{{ m.thinking }}{% endfor %}",
        "{% set n = namespace(a=2) %}{% for x in missing %}{% else %}"
        "{% set n.a = n.a ** 3 %}{% endfor %}{{ '-' * n.a }}",
        "{{ messages[0] | tojson(indent=1, sort_keys=true) }}{{ tools is none }}{{ eos_token }}",
        "{{ messages[1].content is defined }}{{ messages[1].tool_calls[0].function.arguments }}",
    ],
)
def test_templates_have_what_transformers_gives_them(llama3, templated, source):
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": 1.5}}}
    reply = {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [call]}
    messages = [*user("<é>"), reply]
    expected = llama3.oracle.apply_chat_template(messages, chat_template=source)["input_ids"]
    assert expected
    assert templated(source).encode_chat(messages) == expected


def test_templates_know_the_date(templated):
    tokenizer = templated("{{ strftime_now('%Y') }}")
    assert tokenizer.decode(tokenizer.encode_chat(HELLO)) == str(datetime.now().year)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must \x1b[2J alternate') }}", r"Roles must  \[2J alternate"),
        ("{{ 1 + messages[0].content }}", "unsupported operand"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{{ 'a' * 10**12 }}", "characters"),
        ("{{ 9 ** (9 ** 9) }}", "steps"),
        (
            "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
            "steps",
        ),
        ("{% for a in range(99999) %}{{ 'a' * 99999 }}{% endfor %}", "characters"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_a_failing_template_is_one_error(templated, source, message):
    with pytest.raises(InputError, match=f"chat template failed.*{message}"):
        templated(source).encode_chat(HELLO)


def test_a_broken_template_spoils_only_chat(templated):
    tokenizer = templated("\n{% if %}")
    assert tokenizer.decode(tokenizer.encode("Hello")) == "Hello"
    with pytest.raises(FormatError, match="not valid Jinja at line 2"):
        tokenizer.encode_chat(HELLO)


def test_no_template(templated):
    tokenizer = templated("")
    assert not tokenizer.has_chat_template
    with pytest.raises(UnsupportedError, match="no chat template"):
        tokenizer.encode_chat(HELLO)


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "at least one"),
        ("Hello", "must be a list"),
        (HELLO[0], "must be a list"),
        ([*HELLO, "Hello"], r"messages\[1\] must be"),
        ([{"content": "Hello"}], "needs a role"),
        ([{"role": "user\nsystem", "content": "Hello"}], "needs a role"),
        ([{"role": "user"}], "holds None"),
        (user(5), "holds 5"),
        (user([{"type": "image_url"}]), "text parts.*image_url"),
        (user("\ud800"), "lone surrogate"),
        ([HELLO[0] | {"extra": object()}], "JSON values"),
        ([HELLO[0] | {"extra": json.loads("[" * 100 + "]" * 100)}], "64 levels"),
    ],
)
def test_malformed_messages_are_refused(llama3, messages, message):
    with pytest.raises(InputError, match=message):
        llama3.embedded.encode_chat(messages)
