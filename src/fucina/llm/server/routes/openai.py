"""What OpenAI's routes share: tool choices, log-probabilities and the frame of a chunk."""

from collections.abc import Sequence
from typing import Any

from fucina.llm.runtime.scores import TokenScore
from fucina.llm.server.answers import Writer, data
from fucina.llm.server.bodies import Body
from fucina.llm.server.conversation import ToolChoice
from fucina.llm.server.errors import ApiError, invalid, to_json
from fucina.llm.server.jobs import Job, new_id
from fucina.llm.text import Tokenizer
from fucina.llm.text.stream import token_bytes

_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


class StreamOptions(Body):
    include_usage: bool = False


class ChunkWriter(Writer):
    """The frame of chat completions and of completions."""

    def __init__(self, job: Job, prefix: str, chunk_kind: str, options: StreamOptions) -> None:
        super().__init__(job)
        self._head = {"id": new_id(prefix), "created": job.created, "model": job.model}
        self._include_usage = options.include_usage
        self._chunk_head = self._head | {"object": chunk_kind}
        usage = {"usage": None} if options.include_usage else {}
        self._before = f'data: {to_json(self._chunk_head | usage)[:-1]},"choices":['

    def chunk(self, choice: dict[str, Any]) -> str:
        return f"{self._before}{to_json(choice)}]}}\n\n"

    def close(self) -> str:
        last = self._chunk_head | {"choices": [], "usage": self._usage()}
        return (data(last) if self._include_usage else "") + "data: [DONE]\n\n"

    def fail(self, error: ApiError) -> str:
        return error_event(error)

    def body(self, kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    def _usage(self) -> dict[str, Any]:
        usage = self.job.usage()
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


def error_event(error: ApiError) -> str:
    return data(error.for_openai()) + "data: [DONE]\n\n"


def tool_choice(choice: object, parallel: bool) -> ToolChoice:
    match choice:
        case "auto" | "none" | "required":
            return ToolChoice(choice, None, parallel)
        case {"type": "function" | "custom"}:
            return ToolChoice("required", [_tool_name(choice)], parallel=False)
        case {"type": "allowed_tools", "allowed_tools": dict(inner)}:
            return tool_choice({**inner, "type": "allowed_tools"}, parallel)
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            return ToolChoice(mode, [_tool_name(tool) for tool in tools], parallel)
    raise invalid("tool_choice", "It must be auto, none, required, a function or allowed_tools.")


def _tool_name(tool: object) -> object:
    match tool:
        case {"function": {"name": name}} | {"name": name}:
            return name
    raise invalid("tool_choice", "It must name the tool.")


def token_text(tokenizer: Tokenizer, token: int) -> str:
    """A token that holds part of a character is spelled in bytes, so that no two look alike."""
    piece = token_bytes(tokenizer, token)
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def scored_tokens(tokenizer: Tokenizer, scores: Sequence[TokenScore]) -> list[dict[str, Any]]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        text, piece = token_text(tokenizer, token), token_bytes(tokenizer, token)
        return {"token": text, "logprob": finite(logprob), "bytes": list(piece)}

    return [
        entry(score.token, score.logprob) | {"top_logprobs": [entry(*top) for top in score.top]}
        for score in scores
    ]
