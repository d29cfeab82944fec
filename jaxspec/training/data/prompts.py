"""The two sources of prompts: the user's own, or prompts that the target invents.

A source's `script(i)` generates conversation `i`, which is determined by the seed and `i`. The
first `held_out` conversations are kept out of training, and are answered greedily.
"""

import dataclasses
import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxspec.errors import PlanError
from jaxspec.protocols import Target
from jaxspec.text.messages import plain
from jaxspec.text.prompt_files import read_prompts
from jaxspec.text.prompts import encode_prompts, labelled
from jaxspec.text.records import LabelledPrompt, Prompt
from jaxspec.text.turns import without_answer
from jaxspec.training.data.generation import Continuation, Script
from jaxspec.training.data.seed_prompts import draw_seed_prompt

Prompts = str | os.PathLike[str] | Sequence[Prompt | LabelledPrompt]

QUESTION_TEMPERATURE = 0.9
MIN_ANSWER = 2
"""The shortest answer that can be trained on: an anchor and one label."""
_MAX_DRAWS = 1000
_MARK = "jaxspec0content"
"""A placeholder for a user message, to find where the chat template puts one."""


class Conversation(NamedTuple):
    tokens: np.ndarray
    answer_start: int


class AnswerSettings(NamedTuple):
    """The generation settings that all conversations share."""

    length: int
    temperature: float
    seed: int
    chat_template: bool
    template_variables: Mapping[str, Any]

    def answer(self, prompt: np.ndarray, index: int, greedy: bool) -> Script:
        """The script that answers `prompt`, and returns conversation number `index`."""
        seed = int(np.random.SeedSequence([self.seed, index]).generate_state(1)[0])
        text = yield Continuation(prompt, self.length, 0 if greedy else self.temperature, seed)
        return Conversation(text, len(prompt))


def listed_prompts(prompts: Prompts, field: str | None, form: str | None) -> list[LabelledPrompt]:
    if isinstance(prompts, str | os.PathLike):
        return read_prompts(prompts, field, form)
    return labelled(prompts, field)


class GivenPrompts:
    """The user's prompts, shuffled. If more conversations are wanted, the prompts repeat.

    A tenth of the distinct prompts is held out, but at least one and at most `held_out`. `identity`
    is a hash with which a resumed run checks that it has the same prompts. `natural_count` is the
    number of training conversations that answers each prompt once.
    """

    def __init__(
        self, target: Target, records: list[LabelledPrompt], shared: AnswerSettings, held_out: int
    ) -> None:
        ids = [_encode(target, record, shared) for record in records]
        _check_lengths([record.place for record in records], ids, shared.length)
        serialised = b"".join(len(x).to_bytes(4) + x.tobytes() for x in ids)
        self.identity: str | None = hashlib.sha256(serialised).hexdigest()
        ids = [ids[i] for i in np.random.default_rng(shared.seed).permutation(len(ids))]
        distinct = list(dict.fromkeys(x.tobytes() for x in ids))
        if len(distinct) < 2:
            raise PlanError(
                f"Training needs two different prompts, so that one can be held out, and has "
                f"{len(distinct)}. Pass more, or none so that the target invents them."
            )
        held = dict.fromkeys(distinct[: min(held_out, max(1, len(distinct) // 10))])
        self._held = [np.frombuffer(x, np.int32) for x in held]
        self._rest = [x for x in ids if x.tobytes() not in held]
        self._shared, self.held_out = shared, len(held)
        self.natural_count: int | None = len(self._rest)

    def script(self, index: int) -> Script:
        if index < self.held_out:
            return self._shared.answer(self._held[index], index, greedy=True)
        prompt = self._rest[(index - self.held_out) % len(self._rest)]
        return self._shared.answer(prompt, index, greedy=False)


def _encode(target: Target, record: LabelledPrompt, shared: AnswerSettings) -> np.ndarray:
    """Tokenise a prompt without its trailing assistant messages, which the target regenerates."""
    is_begun = {**shared.template_variables, **record.variables}.get("continue_final_message")
    if isinstance(record.prompt, list | tuple | np.ndarray) and not is_begun:
        record = dataclasses.replace(record, prompt=without_answer(plain(record.prompt)))
    options = (shared.chat_template, shared.template_variables)
    return np.array(encode_prompts(target, [record], *options)[0], np.int32)


def _check_lengths(places: list[str], ids: list[np.ndarray], length: int) -> None:
    """Refuse prompts that leave no room for an answer within `length` tokens."""
    sizes = zip(map(len, ids), places, strict=True)
    long = [(size, place) for size, place in sizes if size + MIN_ANSWER > length]
    if long:
        size, place = max(long)
        raise PlanError(
            f"{len(long)} of the prompts leave no room for an answer in length={length}. The longest, "
            f"{place}, has {size} tokens. Remove them, or pass a length well above {size}."
        )


class InventedPrompts:
    """Prompts that the target invents, so that training needs no data set.

    The target completes a user turn from a seed prompt of a few words, and then answers that turn.
    Without a chat template, the seed prompt is the whole prompt and the target continues it.
    """

    identity: str | None = None
    natural_count: int | None = None

    def __init__(self, target: Target, shared: AnswerSettings, held_out: int) -> None:
        """Split the chat template around a user message, and work out how long that may be.

        `_before` is the template's text before the message, and `_frame` is its length in tokens.
        `_closing` holds the tokens after the message, and `_question` is the message's token limit.
        """
        if target.tokenizer is None:
            raise PlanError(
                "The target has no tokenizer.json, so it cannot invent prompts. Pass prompts, as "
                "lists of token ids."
            )
        self._target, self._tokenizer = target, target.tokenizer
        self._shared, self.held_out = shared, held_out
        self._chat = shared.chat_template and target.tokenizer.has_template(
            shared.template_variables
        )
        self._before, self._closing = "", []
        if self._chat:
            turn = [{"role": "user", "content": _MARK}]
            parts = target.tokenizer.render_chat(turn, **shared.template_variables).split(_MARK)
            if len(parts) != 2:
                raise PlanError(
                    "The chat template does not render a user message exactly once, so the target "
                    "cannot invent prompts. Pass prompts."
                )
            self._before = parts[0]
            self._closing = target.tokenizer.encode(parts[1], add_special_tokens=False)
        self._frame = len(self._encode(""))
        # An invented user turn may take a third of the tokens that the template leaves free.
        self._question = (shared.length - self._frame - len(self._closing)) // 3
        if self._question < 2:
            least = self._frame + len(self._closing) + 6
            raise PlanError(
                f"length={shared.length} leaves no room beside the chat template. Pass a length well "
                f"above {least}."
            )
        # Without a template a seed prompt is the whole prompt, so training avoids held-out ones.
        held = () if self._chat else range(held_out)
        self._held_seed_prompts = {self._seed_prompt(self._random(index)) for index in held}

    def _encode(self, seed_prompt: str) -> list[int]:
        return self._tokenizer.encode(self._before + seed_prompt, add_special_tokens=not self._chat)

    def _seed_prompt(self, random: np.random.Generator) -> tuple[int, ...]:
        """Draw and tokenise a seed prompt, cut so that the target can add at least one token."""
        return tuple(self._encode(draw_seed_prompt(random))[: self._frame + self._question - 1])

    def _random(self, index: int) -> np.random.Generator:
        return np.random.default_rng([self._shared.seed, index])

    def script(self, index: int) -> Script:
        """The script that invents the prompt of conversation `index`, and then answers it."""
        random, limit = self._random(index), self._frame + self._question
        avoided = self._held_seed_prompts if index >= self.held_out else set()
        seed_prompts = (self._seed_prompt(random) for _ in range(_MAX_DRAWS))
        if (seed_prompt := next((ids for ids in seed_prompts if ids not in avoided), None)) is None:
            raise PlanError(
                f"Too few distinct seed prompts fit in length={self._shared.length} to hold out "
                f"{self.held_out}. Pass prompts, a larger length or a smaller held_out."
            )
        prompt = np.array(seed_prompt, np.int32)
        if self._chat:
            until = self._closing[0] if self._closing else -1
            seed = int(random.integers(2**32))
            prompt = yield Continuation(prompt, limit, QUESTION_TEMPERATURE, seed, False, until)
            if self._closing and prompt[-1] in (until, *self._target.stop_ids):
                prompt = prompt[:-1]
            prompt = np.concatenate([prompt, np.array(self._closing, np.int32)])
        return (yield from self._shared.answer(prompt, index, greedy=index < self.held_out))
