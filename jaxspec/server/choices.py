"""One choice of a reply: the deltas that stream it, and the whole that those deltas add up to."""

import collections
import math
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxspec.engine.scoring import Score
from jaxspec.engine.streaming import Piece
from jaxspec.server.reply_parser import ReplyParser, ToolCall
from jaxspec.text.detokenizer import OutputDecoder

Json = dict[str, Any]


def _number(logprob: float) -> float:
    """JSON has no infinity, for which OpenAI writes -9999."""
    return logprob if math.isfinite(logprob) else -9999.0


def _tokens(part: Piece | Score) -> Iterator[tuple[int, float, dict[int, float]]]:
    return zip(part.tokens, part.logprobs or (), part.top_logprobs or (), strict=True)


class Echo(NamedTuple):
    """A prompt to put before the output. `score` covers its tokens after the first."""

    text: str
    first_token: str
    score: Score | None


class TextChoice:
    """A choice of `/v1/completions`."""

    def __init__(
        self, index: int, decoder: OutputDecoder, logprobs: bool, echo: Echo | None
    ) -> None:
        self._index, self._decoder, self._has_logprobs, self._echo = index, decoder, logprobs, echo
        self._deltas, self._offset = list[Json](), 0

    def delta(self, piece: Piece) -> Json:
        echo, self._echo = self._echo, None
        delta: Json = {
            "index": self._index,
            "text": (echo.text if echo else "") + (piece.text or ""),
        }
        delta["logprobs"] = self._logprobs(piece, echo) if self._has_logprobs else None
        delta["finish_reason"] = piece.completion and piece.completion.finish_reason
        self._deltas.append(delta)
        return delta

    def _logprobs(self, piece: Piece, echo: Echo | None) -> Json:
        columns: Json = {
            name: [] for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        }

        def add(text: str, *numbers: Any) -> None:
            for column, value in zip(columns.values(), (text, *numbers, self._offset), strict=True):
                column.append(value)
            self._offset += len(text)

        def add_all(part: Piece | Score) -> None:
            for token, logprob, top in _tokens(part):
                named: dict[str, float] = {}
                for other, value in (top | {token: logprob}).items():  # tokens may read alike
                    named.setdefault(self._decoder.decode([other], False), _number(value))
                add(self._decoder.decode([token], False), _number(logprob), named)

        if echo and echo.score:
            add(echo.first_token, None, None)
            add_all(echo.score)
            self._offset = len(echo.text)
        add_all(piece)
        return columns

    def whole(self) -> Json:
        last = self._deltas[-1]
        columns = {
            name: [x for d in self._deltas for x in d["logprobs"][name]]
            for name in last["logprobs"] or ()
        }
        return last | {
            "text": "".join(d["text"] for d in self._deltas),
            "logprobs": columns or None,
        }


class ChatChoice:
    """A choice of `/v1/chat/completions`. Its log-probabilities cover the reasoning and the calls too."""

    def __init__(
        self, index: int, decoder: OutputDecoder, logprobs: bool, parser: ReplyParser
    ) -> None:
        self._index, self._decoder, self._has_logprobs, self._parser = (
            index,
            decoder,
            logprobs,
            parser,
        )
        self._texts: dict[str, str] = collections.defaultdict(str)
        self._calls, self._logprobs = list[Json](), list[Json]()
        self._has_begun, self._finish_reason = False, ""

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._decoder.decode([token], False)
        whole = None if "\ufffd" in text else list(text.encode())
        return {"token": text, "logprob": _number(logprob), "bytes": whole}

    def delta(self, piece: Piece) -> Json:
        delta: Json = {} if self._has_begun else {"role": "assistant"}
        self._has_begun = True
        for part in self._parser.feed(piece.text or "", piece.completion is not None):
            if isinstance(part, ToolCall):
                call = {
                    "id": f"call_{uuid.uuid4().hex[:24]}",
                    "type": "function",
                    "function": part._asdict(),
                }
                delta.setdefault("tool_calls", []).append(call | {"index": len(self._calls)})
                self._calls.append(call)
            elif part[1]:
                field, text = part
                delta[field] = delta.get(field, "") + text
                self._texts[field] += text
        entries = [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*x) for x in top.items()]}
            for token, logprob, top in (_tokens(piece) if self._has_logprobs else ())
        ]
        self._logprobs += entries
        if piece.completion is not None:
            reason = piece.completion.finish_reason
            self._finish_reason = "tool_calls" if self._calls and reason == "stop" else reason
        return self._choice("delta", delta, entries)

    def _choice(self, key: str, message: Json, logprobs: list[Json]) -> Json:
        listed = {"content": logprobs} if self._has_logprobs else None
        return {
            "index": self._index,
            key: message,
            "logprobs": listed,
            "finish_reason": self._finish_reason or None,
        }

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": None if self._calls else "", **self._texts}
        message |= {"tool_calls": self._calls} if self._calls else {}
        return self._choice("message", message, self._logprobs)
