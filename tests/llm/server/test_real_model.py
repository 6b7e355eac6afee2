"""The official clients against the real command, with real weights."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import anthropic
import jsonschema
import numpy as np
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import fucina
from tests.llm.measures import log_probabilities
from tests.llm.server.rig import command

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore:deprecated")]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION, ANSWER = "Name the capital of France.", "The capital of France is Paris."
ASKED = [{"role": "user", "content": QUESTION}]
CONTEXT = 1024
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city."}
SCHEMAS = [
    {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]},
    {"type": "array", "items": {"type": "integer", "minimum": 3, "maximum": 99}, "maxItems": 3},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"anyOf": [{"enum": ["Zürich", "東京"]}, {"type": "null"}]},
    {
        "type": "object",
        "properties": {"name": {"type": "string", "maxLength": 12}, "at": {"$ref": "#/$defs/day"}},
        "required": ["name", "at"],
        "$defs": {"day": {"type": "string", "format": "date"}},
    },
]


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    log = tmp_path_factory.mktemp("smol") / "log"
    with command(
        SMOL, "--context", CONTEXT, "--api-key", "sesame", log=log, key="sesame"
    ) as served:
        yield served
    assert "France" not in log.read_text()
    assert "Traceback" not in log.read_text()


def chat(server, messages=ASKED, model=SMOL, **options):
    return server.openai.chat.completions.create(model=model, messages=messages, **options)


def test_chat_completions(smol):
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION}]}]
    whole = chat(smol, parts)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (ANSWER, "stop")
    assert whole.usage.prompt_tokens == len(fucina.load_tokenizer(SMOL).encode_chat(ASKED))
    assert whole.usage.completion_tokens == 7

    *chunks, last = chat(smol, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_sampling_options(smol):
    def texts(**options):
        return [choice.message.content for choice in chat(smol, **options).choices]

    assert texts(stop="ance i") == ["The capital of Fr"]
    assert texts(max_completion_tokens=2) == ["The capital"]
    (paris,) = fucina.load_tokenizer(SMOL).encode(" Paris")
    assert texts(logit_bias={paris: 100}, max_tokens=2) == [" Paris Paris"]
    sampled = {"temperature": 1.8, "max_tokens": 6, "n": 3}
    first = texts(seed=1, **sampled)
    assert len(set(first)) == 3
    assert first == texts(seed=1, **sampled) != texts(seed=100, **sampled)


def test_completions_with_the_models_own_logprobs(smol):
    # The first token's score is null, as OpenAI sends it, though its client's types allow none.
    lenient = openai.OpenAI(base_url=f"{smol.url}/v1", api_key="sesame")
    prompt, create = "The capital of France is", lenient.completions.create
    options = {"model": SMOL, "prompt": prompt, "max_tokens": 3, "echo": True, "logprobs": 2}
    (choice,) = create(**options).choices
    scores = choice.logprobs
    assert choice.text.startswith(f"{prompt} Paris")
    assert "".join(scores.tokens) == choice.text
    assert all(map(choice.text.startswith, scores.tokens, scores.text_offset))
    with fucina.load(SMOL, "cpu", threads=1, context=CONTEXT) as model:
        ids = model.tokenizer.encode(choice.text)
        expected = log_probabilities(model.logits(ids))[np.arange(len(ids) - 1), ids[1:]]
    assert scores.token_logprobs[0] is None
    np.testing.assert_allclose(scores.token_logprobs[1:], expected, atol=1e-5)

    chunks = [chunk.choices[0] for chunk in create(**options, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [p for chunk in chunks for p in chunk.logprobs.token_logprobs] == scores.token_logprobs
    scored = create(**options | {"max_tokens": 0, "prompt": [ids, ids[:3]]}).choices
    assert scored[0].logprobs.token_logprobs == scores.token_logprobs
    assert scored[1].text == "The capital of"


def test_chat_logprobs(smol):
    options = {"logprobs": True, "top_logprobs": 3}
    scores = chat(smol, **options).choices[0].logprobs.content
    assert b"".join(bytes(score.bytes) for score in scores) == ANSWER.encode()
    for score in scores:
        assert (score.token, score.logprob) == (
            score.top_logprobs[0].token,
            score.top_logprobs[0].logprob,
        )
        assert 0.3 < sum(math.exp(top.logprob) for top in score.top_logprobs) <= 1
    parts = [chunk.choices[0].logprobs for chunk in chat(smol, **options, stream=True)]
    assert [score.logprob for part in parts if part for score in part.content] == [
        score.logprob for score in scores
    ]


def test_responses(smol):
    responses = smol.openai.responses
    whole = responses.create(model=SMOL, input=QUESTION)
    assert (whole.output_text, whole.status, whole.usage.output_tokens) == (ANSWER, "completed", 7)
    with responses.stream(model=SMOL, input=ASKED) as stream:
        events = list(stream)
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == ANSWER
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert stream.get_final_response().output_text == ANSWER

    later = responses.create(
        model=SMOL, input="And of Italy?", previous_response_id=whole.id, max_output_tokens=6
    )
    assert later.output_text == "The capital of Italy is Rome"
    assert later.incomplete_details.reason == "max_output_tokens"
    assert later.usage.input_tokens_details.cached_tokens >= whole.usage.total_tokens - 1


def test_messages(smol):
    messages, request = smol.anthropic.messages, {"model": SMOL, "messages": ASKED}
    whole = messages.create(**request, max_tokens=20)
    assert (whole.content[0].text, whole.stop_reason) == (ANSWER, "end_turn")
    counted = messages.count_tokens(**request).input_tokens
    assert counted == whole.usage.input_tokens + whole.usage.cache_read_input_tokens
    with messages.stream(**request, max_tokens=20, stop_sequences=[" is"]) as stream:
        assert "".join(stream.text_stream) == "The capital of France"
        last = stream.get_final_message()
    assert (last.stop_reason, last.stop_sequence) == ("stop_sequence", " is")
    assert (last.usage.input_tokens, last.usage.cache_read_input_tokens) == (1, counted - 1)

    begun = [*ASKED, {"role": "assistant", "content": "The capital of France"}]
    rest = messages.create(model=SMOL, messages=begun, max_tokens=2)
    assert (rest.content[0].text, rest.stop_reason) == (" is Paris", "max_tokens")


def test_a_session(smol):
    name = smol.openai.post("/sessions", body={"max_tokens": 7}, cast_to=object)["id"]
    try:
        session = SimpleNamespace(
            openai=smol.openai.copy(base_url=f"{smol.url}/v1/sessions/{name}")
        )
        first = chat(session)
        assert first.choices[0].message.content == ANSWER
        chunks = chat(session, [{"role": "user", "content": "And of Italy?"}], stream=True)
        assert "".join(c.choices[0].delta.content or "" for c in chunks).endswith("Italy is Rome.")
        assert smol.openai.get(f"/sessions/{name}", cast_to=object)["turns"] == 2
    finally:
        smol.openai.delete(f"/sessions/{name}", cast_to=object)


def test_models_and_monitoring(smol):
    (model,) = smol.openai.models.list()
    assert (model.id, model.context_length) == (SMOL, CONTEXT)
    assert smol.openai.models.retrieve(SMOL) == model
    assert [model.max_input_tokens for model in smol.anthropic.models.list()] == [CONTEXT]
    assert smol.anthropic.models.retrieve(SMOL).id == SMOL
    assert smol.http.get("/health").json() == {"status": "ok"}
    assert 135e6 < smol.status()["memory"]["weight_bytes"] < 160e6

    def generated():
        families = text_string_to_metric_families(smol.http.get("/metrics").text)
        samples = [s for f in families for s in f.samples if s.name == "fucina_tokens_total"]
        return sum(sample.value for sample in samples if sample.labels["kind"] == "generated")

    before = generated()
    chat(smol)
    assert generated() == before + 7


def test_a_prompt_too_long(smol):
    long = [{"role": "user", "content": "word " * CONTEXT}]
    counts = r"has 1,0\d\d tokens, and the context holds 1,024"
    for request in (
        lambda: chat(smol, long),
        lambda: chat(smol, long, stream=True),
        lambda: smol.openai.completions.create(model=SMOL, prompt=long[0]["content"]),
        lambda: smol.openai.responses.create(model=SMOL, input=long),
        lambda: list(smol.openai.responses.create(model=SMOL, input=long, stream=True)),
    ):
        with pytest.raises(openai.APIError, match=counts) as caught:
            request()
        assert caught.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long.*{counts}"):
        smol.anthropic.messages.create(model=SMOL, messages=long, max_tokens=1)
    assert smol.anthropic.messages.count_tokens(model=SMOL, messages=long).input_tokens > CONTEXT


def test_fifty_of_fifty_replies_fit_their_schemas(smol):
    texts = []
    for seed, loose in enumerate(SCHEMAS):
        schema = loose | {"additionalProperties": False}
        wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        reply = chat(smol, response_format=wanted, temperature=1, seed=10 * seed, n=10)
        for choice in reply.choices:
            assert choice.finish_reason == "stop"
            checker = jsonschema.FormatChecker()
            jsonschema.validate(json.loads(choice.message.content), schema, format_checker=checker)
            texts.append(choice.message.content)
    assert len(texts) == 50
    assert len(set(texts)) > 20


def test_a_forced_call_from_a_model_that_knows_no_tools(smol):
    schema = CITY | {"properties": {"city": {"enum": ["Paris"]}}, "additionalProperties": False}
    reply = smol.anthropic.messages.create(
        model=SMOL,
        messages=ASKED,
        max_tokens=80,
        tools=[WEATHER | {"input_schema": schema}],
        tool_choice={"type": "tool", "name": "get_weather"},
    )
    assert [(block.name, block.input) for block in reply.content] == [
        ("get_weather", {"city": "Paris"})
    ]
    assert reply.stop_reason == "tool_use"


def test_eight_at_once_get_what_each_gets_alone(smol):
    def ask(number):
        question = f"{'Think. ' * number**2}Write about the number {number}."
        reply = chat(smol, [{"role": "user", "content": question}], max_tokens=12, logprobs=True)
        return [(score.token, score.logprob) for score in reply.choices[0].logprobs.content]

    steps = smol.status()["counts"]["steps"]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(ask, range(8)))
    assert smol.status()["counts"]["steps"] - steps < sum(map(len, together)) / 2
    assert together == [ask(number) for number in range(8)]


@pytest.mark.slow
def test_granite_completes_a_tool_loop_in_each_api(tmp_path):
    asked = [{"role": "user", "content": "What is the weather in Boston right now?"}]
    result = '{"temperature": "17 C", "sky": "foggy"}'

    def check(name, arguments, answer):
        assert (name, arguments) == ("get_weather", {"city": "Boston"})
        assert "17" in answer
        assert "fog" in answer.lower()

    with command(GRANITE, "--context", 2048, log=tmp_path / "log") as granite:
        tools = [{"type": "function", "function": WEATHER | {"parameters": CITY}}]
        for opening in ([], [{"role": "developer", "content": "You are a helpful assistant."}]):
            with granite.openai.chat.completions.stream(
                model=GRANITE, messages=opening + asked, tools=tools, max_tokens=100
            ) as stream:
                (choice,) = stream.get_final_completion().choices
            assert choice.finish_reason == "tool_calls", choice.message.content
            (call,) = choice.message.tool_calls
            told = [choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
            last = chat(granite, opening + asked + told, GRANITE, tools=tools, max_tokens=100)
            check(
                call.function.name,
                json.loads(call.function.arguments),
                last.choices[0].message.content,
            )

        request = {"model": GRANITE, "tools": [WEATHER | {"input_schema": CITY}], "max_tokens": 100}
        (use,) = granite.anthropic.messages.create(**request, messages=asked).content
        returned = {"type": "tool_result", "tool_use_id": use.id, "content": result}
        told = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [returned]}]
        last = granite.anthropic.messages.create(**request, messages=asked + told)
        check(use.name, use.input, last.content[0].text)

        tools = [WEATHER | {"type": "function", "parameters": CITY}]
        request = {"model": GRANITE, "tools": tools, "max_output_tokens": 100}
        (item,) = granite.openai.responses.create(**request, input=asked).output
        returned = {"type": "function_call_output", "call_id": item.call_id, "output": result}
        last = granite.openai.responses.create(**request, input=[*asked, item, returned])
        check(item.name, json.loads(item.arguments), last.output_text)
