"""Read a request's JSON within stated limits, and the fields that every API shares."""

import codecs
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar, cast

import numpy as np
from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import from_json
from starlette.requests import Request

from fucina.llm.runtime.requests import Options
from fucina.llm.server.errors import ApiError, invalid, unsupported

MAX_BODY_BYTES = 16 * 2**20
SMALL_BODY, LARGE_BODY = 2**14, 2**20
"""A small one is parsed on the HTTP loop. Large ones have a thread to themselves."""
MAX_NESTING = 60
MAX_VALUES = 1_000_000
MAX_CHOICES = 64
MAX_TOP_LOGPROBS = 20

Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1

# Fields of these APIs, and of other servers, that would change the reply. Any other is ignored.
_UNSUPPORTED = (
    *("audio", "background", "bad_words", "conversation", "container", "dry_multiplier"),
    *("dynatemp_range", "function_call", "functions", "grammar", "guided_choice", "guided_grammar"),
    *("guided_json", "guided_regex", "json_schema", "lora", "mcp_servers", "min_tokens"),
    *("mirostat", "moderation", "prompt", "stop_token_ids", "structured_outputs", "suffix"),
    *("truncate_prompt_tokens", "use_beam_search", "xtc_probability"),
)
_ONLY_VALUE = {"modalities": ["text"], "length_penalty": 1, "typical_p": 1, "tfs_z": 1}


class Body(BaseModel):
    """Null stands for a field that is left out."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            raise ValueError("Input should be an object")
        return {name: value for name, value in fields.items() if value is not None}


class Sampled(Body):
    """A request for a reply. Each API's names for an option are taken by all."""

    model: str | None = None
    stream: bool = False
    max_tokens: int | None = Field(
        None,
        ge=0,
        validation_alias=AliasChoices("max_completion_tokens", "max_output_tokens", "max_tokens"),
    )
    stop: list[str] | None = Field(None, validation_alias=AliasChoices("stop", "stop_sequences"))
    ignore_eos: bool | None = None
    temperature: float | None = None
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] | None = None
    seed: int | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return ([stop] if stop else []) if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _nothing_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            # For a web search, even an empty object is a request.
            asked = name == "web_search_options" or (value and name in _UNSUPPORTED)
            if asked or value != _ONLY_VALUE.get(name, value):
                raise unsupported(name)
        return self

    def options(self) -> Options:
        """Return the options that the request sets."""
        chosen = {name: getattr(self, name, None) for name in Options.__annotations__}
        if self.top_k == -1:  # vLLM's word for no limit.
            chosen["top_k"] = 0
        if self.logit_bias:
            chosen["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        return cast(Options, {name: value for name, value in chosen.items() if value is not None})


B = TypeVar("B", bound=Body)


async def read_bytes(request: Request) -> bytes:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal():
        _check_size(int(declared))
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        _check_size(len(content))
    return bytes(content)


def parse(content: bytes, kind: type[B]) -> B:
    content = content.removeprefix(codecs.BOM_UTF8) or b"{}"
    _check_structure(content)
    try:
        value = from_json(content, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        cause = " A string holds half of a surrogate pair." * ("hex escape" in str(error))
        message = f"The body is not valid JSON: {error}.{cause}"
        raise ApiError(400, message, "invalid_json") from None
    return validated(value, kind, "")


def validated(value: object, kind: type[B], where: str) -> B:
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        raise _explained(error.errors(include_input=False)[0], where) from None


def _explained(problem: Mapping[str, Any], where: str) -> ApiError:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in problem["loc"])
    param = (where + "".join(steps)).lstrip(".") or "body"
    return invalid(param, problem["msg"].removeprefix("Value error, ") + ".")


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"A body may have {MAX_BODY_BYTES:,} bytes at most.", "body_too_large")


def _check_structure(content: bytes) -> None:
    """Parsing holds the GIL for as long as it makes objects, so they are counted first."""
    if len(content) < MAX_VALUES and content.count(b"[") + content.count(b"{") <= MAX_NESTING:
        return
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(quotes) | quotes)]  # Those outside strings.
    changes = _DEPTH_CHANGE[marks]
    if np.count_nonzero(changes >= 0) > MAX_VALUES:  # A value follows each opening and comma.
        raise ApiError(413, f"A body may have {MAX_VALUES:,} values at most.", "body_too_large")
    if changes[: 2 * MAX_VALUES].cumsum().max(initial=0) > MAX_NESTING:
        raise ApiError(400, f"A body may nest {MAX_NESTING} levels deep at most.", "invalid_json")
