"""The reply to one request: its work on the engine, as a stream of chunks or as one object."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from jaxspec.constraints.constraint import Constraint
from jaxspec.engine.completion import Completion
from jaxspec.engine.engine import Engine
from jaxspec.engine.handle import RequestHandle, read_pieces
from jaxspec.engine.scoring import Score
from jaxspec.protocols import Target
from jaxspec.server.bodies import Body, ChatBody, CompletionBody
from jaxspec.server.choices import ChatChoice, Echo, Json, TextChoice
from jaxspec.server.errors import ApiError
from jaxspec.server.metrics import Metrics
from jaxspec.server.reply_parser import CALL, ReplyParser
from jaxspec.text.detokenizer import OutputDecoder
from jaxspec.text.prompts import encode_prompts
from jaxspec.text.reasoning import THINK, final_tag

_SCORING = ThreadPoolExecutor(32)
"""The threads that wait for scores. They are apart from those that tokenise, which must stay free."""
_CONSTRAINING = ThreadPoolExecutor(4)
"""The threads that compile constraints, which can take seconds."""


class Served(NamedTuple):
    """The model that a server offers, and the name by which clients ask for it."""

    name: str
    target: Target
    engine: Engine


class Reply:
    """Call `start`, then `chunks` or `whole`, and always `close`."""

    def __init__(self, served: Served, body: Body, metrics: Metrics) -> None:
        assert served.target.tokenizer is not None
        self._served, self._body, self._metrics = served, body, metrics
        self._tokenizer, self._is_chat = served.target.tokenizer, isinstance(body, ChatBody)
        self._handles: list[RequestHandle] = []
        self._choices: list[ChatChoice | TextChoice] = []
        self._completions: dict[int, Completion] = {}
        self._is_closed = False
        kind = "chatcmpl" if self._is_chat else "cmpl"
        self._header = {
            "id": f"{kind}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": served.name,
        }

    async def start(self) -> None:
        """Check the request and queue its prompts. What may take long runs in a thread."""
        body, options = self._body, self._body.options(self._served.target)
        prompts, top = await asyncio.to_thread(self._encode), options["top_logprobs"]
        self._check_lengths(prompts, options["max_new_tokens"])
        if body.constraint:
            await asyncio.wrap_future(_CONSTRAINING.submit(self._submit, prompts, options))
        else:
            self._submit(prompts, options)
        scores: list[Any] = [None] * len(prompts)
        if isinstance(body, CompletionBody) and body.echo and top is not None:
            scores = await self._score(prompts, top)
        for given, ids, score in zip(body.prompts, prompts, scores, strict=True):
            self._add_choices(given, ids, score, top is not None)

    def _submit(self, prompts: list[list[int]], options: dict[str, Any]) -> None:
        if arguments := self._body.constraint:
            reasons = self._is_chat and any(THINK in x for x in self._tokenizer.templates.values())
            options = options | {"constraint": Constraint(**arguments, reasoning=reasons)}
        for ids in prompts:
            self._handles.append(handle := self._served.engine.submit(ids, **options))
            if self._is_closed:  # the client went away while this ran in a thread
                return handle.cancel()

    def _check_lengths(self, prompts: list[list[int]], budget: int | None) -> None:
        limit, more = self._served.engine.plan.max_context, 1 if budget is None else budget
        for index, ids in enumerate(prompts):
            if len(ids) + more > limit:
                problem = f"Prompt {index} has {len(ids)} tokens, which with {more} more is beyond"
                advice = f"the context of {limit}. Shorten it, or lower max_tokens."
                raise ApiError(400, f"{problem} {advice}", code="context_length_exceeded")

    async def _score(self, prompts: list[list[int]], top: int) -> list[Score]:
        """Score the prompts. That cannot be cancelled, so the request keeps its place until it ends."""
        pairs = [ids[:1] for ids in prompts], [ids[1:] for ids in prompts]
        scoring = _SCORING.submit(self._served.engine.score, *pairs, top_logprobs=top)
        try:
            return await asyncio.wrap_future(scoring)
        except asyncio.CancelledError:
            for handle in self._handles:
                handle.cancel()
            if not scoring.cancel():
                await asyncio.wait([asyncio.wrap_future(scoring)])
            raise

    def _encode(self) -> list[list[int]]:
        body, target = self._body, self._served.target
        if not isinstance(body, ChatBody):
            return encode_prompts(target, body.prompts, False)
        if body.offered_tools and not any(CALL in x for x in self._tokenizer.templates.values()):
            problem = f"This model's chat template does not call tools with {CALL}, as Qwen's does."
            raise ApiError(400, f"{problem} Leave out tools.", "tools")
        return encode_prompts(target, body.prompts, True, body.template_variables)

    def _add_choices(self, given: Any, ids: list[int], score: Score | None, logprobs: bool) -> None:
        body, tokenizer, echo = self._body, self._tokenizer, None
        if isinstance(body, CompletionBody) and body.echo:
            text = given if isinstance(given, str) else tokenizer.decode(ids, False)
            echo = Echo(text, tokenizer.decode(ids[:1], False), score)
        is_thinking = final_tag(tokenizer, ids) == THINK
        for _ in range(body.n):
            common = len(self._choices), OutputDecoder(tokenizer, ids), logprobs
            if isinstance(body, ChatBody):
                self._choices.append(
                    ChatChoice(*common, ReplyParser(body.offered_tools, is_thinking))
                )
            else:
                self._choices.append(TextChoice(*common, echo))

    async def _deltas(self) -> AsyncIterator[Json]:
        for prompt, handle in enumerate(self._handles):
            async for piece in read_pieces(handle, merged=True):
                index = prompt * self._body.n + piece.sample
                if (completion := piece.completion) is not None:
                    self._completions[index] = completion
                    self._metrics.record(completion)
                    if completion.finish_reason == "error":
                        raise ApiError(
                            500, "The model's logits became non-finite. Check its weights."
                        )
                    if completion.finish_reason == "cancelled":
                        raise ApiError(503, "The server is stopping. Send the request again later.")
                yield self._choices[index].delta(piece)

    def _usage(self) -> Json:
        """Count each prompt once. The sample that read it has the fewest cached tokens."""
        n, prompts, cached = self._body.n, 0, 0
        for first in range(0, len(self._choices), n):
            prompts += self._completions[first].prompt_tokens or 0
            cached += min(self._completions[first + i].cached_tokens or 0 for i in range(n))
        output = sum(len(completion.tokens) for completion in self._completions.values())
        counts = {
            "prompt_tokens": prompts,
            "completion_tokens": output,
            "total_tokens": prompts + output,
        }
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}

    async def chunks(self) -> AsyncIterator[Json]:
        header = self._header | {
            "object": "chat.completion.chunk" if self._is_chat else "text_completion"
        }
        async for delta in self._deltas():
            yield header | {"choices": [delta]}
        if self._body.stream_options.include_usage:
            yield header | {"choices": [], "usage": self._usage()}

    async def whole(self) -> Json:
        async for _ in self._deltas():
            pass
        header = self._header | {
            "object": "chat.completion" if self._is_chat else "text_completion"
        }
        return header | {"choices": [x.whole() for x in self._choices], "usage": self._usage()}

    def close(self) -> None:
        """Cancel whatever has not ended."""
        self._is_closed = True
        for handle in self._handles:
            handle.cancel()
        if unfinished := len(self._handles) * self._body.n - len(self._completions):
            self._metrics.ended.labels("cancelled").inc(unfinished)
