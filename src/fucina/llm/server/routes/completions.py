"""OpenAI's /v1/completions: raw text or token ids, with no chat template."""

import codecs
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from fucina.llm.runtime.prompts import checked_ids, encode
from fucina.llm.runtime.scores import TokenScore
from fucina.llm.server.answers import Answer
from fucina.llm.server.bodies import MAX_CHOICES, Choices, Sampled, TopLogprobs
from fucina.llm.server.errors import invalid, unsupported
from fucina.llm.server.jobs import Choice, Job
from fucina.llm.server.resident import Resident
from fucina.llm.server.routes.openai import ChunkWriter, StreamOptions, finite, token_text
from fucina.llm.server.service import Service, service_of
from fucina.llm.text.channels import Event, PlainReader, Text
from fucina.llm.text.stream import token_bytes

router = APIRouter()

_DEFAULT_TOKENS = 16  # OpenAI's, for this route alone.


class CompletionRequest(Sampled):
    prompt: Any
    n: Choices = 1
    best_of: int | None = None
    echo: bool = False
    logprobs: TopLogprobs | None = None
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    response_format: dict[str, Any] = Field(default_factory=dict)

    def prompts(self) -> list[Any]:
        if self.best_of not in (None, self.n):
            raise unsupported("best_of", "A value other than n")
        if self.response_format.get("type", "text") != "text":
            raise unsupported("response_format", "On this route, JSON output")
        prompt = self.prompt
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = prompt if several else [prompt]
        if len(prompts) * self.n > MAX_CHOICES:
            raise invalid("prompt", f"The number of prompts times n may be {MAX_CHOICES} at most.")
        return list(prompts)


@router.post("/v1/completions")
async def completions(request: Request) -> Response:
    service = service_of(request)
    received = await service.receive(request, CompletionRequest)
    body = received.body
    async with service.using(body.model) as resident:
        job = service.start(resident, await received.run(_choices, service, resident, body))
    return Answer(CompletionWriter(job, body), body.stream)


def _choices(service: Service, resident: Resident, body: CompletionRequest) -> list[Choice]:
    runtime = resident.runtime
    choices: list[Choice] = []
    for number, prompt in enumerate(body.prompts()):
        if isinstance(prompt, str):
            ids = encode(prompt, runtime.tokenizer, runtime.context)
        elif isinstance(prompt, list):
            ids = checked_ids(prompt, runtime.vocabulary)
        else:
            raise invalid("prompt", "It must be text, a list of token ids, or a list of either.")
        for index in range(body.n):
            options = service.options(body.options(), index)
            options.setdefault("max_tokens", _DEFAULT_TOKENS)
            reply = runtime.reply(ids, options, logprobs=body.logprobs, score_prompt=body.echo)
            choices.append(Choice(len(choices), reply, PlainReader()))
            choices[-1].prompt_index = number
    return choices


class CompletionWriter(ChunkWriter):
    def __init__(self, job: Job, body: CompletionRequest) -> None:
        super().__init__(job, "cmpl-", "text_completion", body.stream_options)
        self._prompts = body.prompts()
        self._unechoed = set(job.choices) if body.echo else set()
        self._offsets = {choice: _Offsets() for choice in job.choices if job.scored}

    def write(self, choice: Choice, events: list[Event]) -> str:
        fields = self._fields(choice, events)
        scored = fields["logprobs"] and fields["logprobs"]["tokens"]
        return self.chunk(fields) if fields["text"] or scored or choice.ended else ""

    def whole(self) -> dict[str, Any]:
        choices = [self._fields(choice, choice.read()) for choice in self.job.choices]
        return self.body("text_completion", choices)

    def _fields(self, choice: Choice, events: list[Event]) -> dict[str, Any]:
        text = "".join([event.text for event in events if isinstance(event, Text)])
        unscored = []
        if choice in self._unechoed:
            self._unechoed.remove(choice)
            prompt = self._prompts[choice.prompt_index]
            prompt = prompt if isinstance(prompt, str) else self.job.tokenizer.decode(prompt)
            if self.job.scored:  # The tokenizer may have put BOS or a space before the text.
                pieces = (token_bytes(self.job.tokenizer, token) for token in choice.reply.prompt)
                spelled = b"".join(pieces).decode(errors="replace")
                self._offsets[choice] = _Offsets(len(prompt) - len(spelled))
            text = prompt + text
            unscored = choice.reply.prompt[:1]  # Nothing comes before it.
        return {
            "index": choice.index,
            "text": text,
            "logprobs": self._scores(choice, unscored) if self.job.scored else None,
            "finish_reason": choice.finish_reason,
        }

    def _scores(self, choice: Choice, unscored: Sequence[int]) -> dict[str, Any]:
        tokenizer, scores = self.job.tokenizer, choice.read_scores()
        tokens, blanks = [*unscored, *(score.token for score in scores)], [None] * len(unscored)

        def likeliest(score: TokenScore) -> dict[str, float]:
            pairs = (*score.top, (score.token, score.logprob))
            return {token_text(tokenizer, token): finite(logprob) for token, logprob in pairs}

        offsets = self._offsets[choice]
        return {
            "tokens": [token_text(tokenizer, token) for token in tokens],
            "token_logprobs": [*blanks, *(finite(score.logprob) for score in scores)],
            "top_logprobs": [*blanks, *map(likeliest, scores)],
            "text_offset": [offsets.place(token_bytes(tokenizer, token)) for token in tokens],
        }


class _Offsets:
    """Counts the characters of the tokens so far."""

    def __init__(self, start: int = 0) -> None:
        self._utf8, self._length = codecs.getincrementaldecoder("utf-8")(errors="replace"), start

    def place(self, piece: bytes) -> int:
        start = self._length
        self._length += len(self._utf8.decode(piece))
        return max(start, 0)
