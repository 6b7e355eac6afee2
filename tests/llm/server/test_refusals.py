"""Bad requests, and the guards. Each error has the shape of the API that was called."""

import json

import anthropic
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.datastructures import Headers

from fucina.errors import InputError
from fucina.llm.server.bodies import MAX_BODY_BYTES, MAX_NESTING, MAX_VALUES
from fucina.llm.server.errors import ApiError
from fucina.llm.server.guards import Access
from tests.llm.server.requests import SOUND, mutated
from tests.llm.server.rig import HELLO, Clients, Puppet, serving

CHAT, COMPLETIONS, RESPONSES, MESSAGES = SOUND
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]


def post(server, path, **fields):
    own = {"prompt": "Hi"} if path == COMPLETIONS else {"messages": HELLO, "input": "Hi"}
    return server.http.post(path, json={"model": "untaught", "max_tokens": 1, **own, **fields})


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        (CHAT, {"messages": []}, "messages: There must be at least one"),
        (CHAT, {"messages": [{"role": "god", "content": ""}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (CHAT, {"messages": IMAGE}, "messages[0].content[0]: The model reads only text"),
        (CHAT, {"n": 65}, "n: Input should be less than or equal to 64"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"temperature": -1}, "temperature must be"),
        (CHAT, {"max_tokens": True}, "max_tokens"),
        (CHAT, {"logit_bias": {"999999": 1}}, "not a token id"),
        (CHAT, {"logit_bias": {"²": 1}}, "logit_bias"),
        (CHAT, {"top_logprobs": 21, "logprobs": True}, "top_logprobs"),
        (CHAT, {"stop": [""]}, "non-empty"),
        (CHAT, {"tool_choice": "required"}, "there are no tools"),
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "f"}}}, "no tool named"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "needs a schema"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities: This is not supported"),
        (CHAT, {"guided_regex": "a+"}, "guided_regex: This is not supported"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"model": None}, "Name a model"),
        (COMPLETIONS, {"suffix": "end"}, "suffix: This is not supported"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (COMPLETIONS, {"prompt": [-1]}, "not a token id"),
        (COMPLETIONS, {"prompt": []}, "empty"),
        (COMPLETIONS, {"prompt": ["a"] * 33, "n": 2}, "64 at most"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"truncation": "auto"}, "truncation"),
        (RESPONSES, {"tools": [{"type": "file_search"}]}, "'file_search' is not supported"),
        (RESPONSES, {"input": [{"type": "computer_call"}]}, "'computer_call' is not supported"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0]"),
        (MESSAGES, {"messages": IMAGE}, "messages[0].content[0]"),
    ],
)
def test_a_refusal_names_its_cause(staged, path, fields, message):
    response = post(staged, path, **fields)
    body = response.json()
    assert response.status_code == 400
    assert message in body["error"]["message"]
    assert body["error"]["type"] == "invalid_request_error"
    assert body.get("type") == ("error" if path == MESSAGES else None)


def test_harmless_fields_are_ignored(staged):
    fields = {"user": "me", "store": False, "keep_alive": "5m", "mirostat": 0, "typical_p": 1.0}
    fields |= {"stop": "", "seed": None, "top_k": -1, "tools": [], "max_completion_tokens": 1}
    assert post(staged, CHAT, **fields).json()["usage"]["completion_tokens"] <= 1


@pytest.mark.parametrize("name", ["../hermes", "/tmp/model.gguf", "owner/name", ""])
def test_only_a_served_model_can_be_named(staged, name):
    with pytest.raises(openai.NotFoundError, match="These are served: hermes") as caught:
        staged.openai.chat.completions.create(model=name, messages=HELLO)
    assert caught.value.code == "model_not_found"
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        staged.anthropic.messages.create(model=name, messages=HELLO, max_tokens=1)


@pytest.mark.parametrize(
    ("content", "status", "message"),
    [
        (b'{"model": ', 400, "not valid JSON"),
        (b'{"temperature": NaN}', 400, "not valid JSON"),
        (b'{"model": "\\ud800"}', 400, "half of a surrogate pair"),
        (b'{"model": "\xff"}', 400, "not valid JSON"),
        (b"[]", 400, "body: Input should be an object"),
        (b"[" * (MAX_NESTING + 1) + b"]" * (MAX_NESTING + 1), 400, f"nest {MAX_NESTING} levels"),
        (b"[" + b"0," * MAX_VALUES + b"0]", 413, "1,000,000 values"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "16,777,216 bytes"),
        (iter([b" " * 2**20] * 17), 413, "16,777,216 bytes"),
    ],
    ids=range(9),
)
def test_a_body_that_cannot_be_read(staged, content, status, message):
    response = staged.http.post(CHAT, content=content)
    assert response.status_code == status
    assert message in response.json()["error"]["message"]


def test_marks_of_saved_files_and_brackets_in_text_are_no_trouble(staged):
    messages = [{"role": "user", "content": '\\"' + "[{" * MAX_NESTING + "\\"}]
    text = json.dumps({"model": "untaught", "messages": messages, "max_tokens": 1}, indent=1)
    content = text.replace("\n", "\r\n").encode("utf-8-sig")
    assert staged.http.post(CHAT, content=content).status_code == 200


def test_unknown_routes(staged):
    assert staged.http.get("/v1/embeddings").json()["error"]["code"] == "unknown_url"
    assert staged.http.get(CHAT).status_code == 405
    for path in ("/chat/completions", "/v1/v1/messages"):
        assert "base URL" in staged.http.post(path).text


@settings(max_examples=300)
@given(path=st.sampled_from(list(SOUND)), random=st.randoms(use_true_random=True))
def test_no_mutation_of_a_request_is_the_servers_fault(troupe, path, random):
    troupe.puppets["hermes"].say(None)
    response = troupe.http.post(path, json=mutated(SOUND[path] | {"model": "hermes"}, random))
    assert response.status_code in (200, 400, 404), response.text
    assert "server_error" not in response.text
    assert "api_error" not in response.text


def test_the_key_host_and_origin_are_checked():
    access = Access(api_key="sesame", hosts=["Forge.example:8000"], origins=["https://ui.example/"])
    with serving({"untaught": Puppet()}, access) as server:
        assert server.openai.models.list().data
        assert server.anthropic.models.list().data
        stranger = Clients(server.url, "barley")
        with pytest.raises(openai.AuthenticationError, match="missing or wrong"):
            stranger.openai.models.list()
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            stranger.anthropic.models.list()
        codes = [stranger.http.get(path).status_code for path in ("/health", "/status", "/metrics")]
        assert codes == [200, 401, 401]

        def refusal(**headers):
            response = server.http.get("/health", headers=headers)
            return response.status_code == 403 and response.json()["error"]["message"]

        for host in ("localhost:1", "[::1]:1", "forge.example", "LOCALHOST."):
            assert not refusal(host=host)
        for host in ("evil.example", "localhost.evil.example", "192.0.2.1", "localhost@evil", ""):
            assert "--allow-host" in refusal(host=host)
        for origin in ("null", "https://ui.example.evil", "http://localhost:3000"):
            assert "--allow-origin" in refusal(origin=origin)
        assert not refusal(origin=server.url)

        page = {"Origin": "https://ui.example", "Access-Control-Request-Method": "POST"}
        for response in (
            stranger.http.options(CHAT, headers=page),
            server.http.get("/status", headers=page),
        ):
            assert response.status_code == 200
            assert response.headers["access-control-allow-origin"] == page["Origin"]


def test_another_address_needs_a_key_or_a_waiver():
    for host in ("0.0.0.0", "::", "192.0.2.1", "forge.example", ""):
        with pytest.raises(InputError, match="--api-key, or --no-api-key"):
            Access(host)
    with pytest.raises(InputError, match="--api-key takes"):
        Access("0.0.0.0", api_key="")
    for access in (Access("0.0.0.0", api_key="k"), Access("0.0.0.0", keyless=True)):
        access.check_address(Headers({"host": "192.0.2.1:8000"}))
        with pytest.raises(ApiError, match="--allow-host"):
            access.check_address(Headers({"host": "evil.example"}))
