"""A request: the prompts of one call with its settings, and the plan that they need."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxspec.cache_plan import MAX_TOP_LOGPROBS
from jaxspec.constraints.constraint import checked_automaton, start_state
from jaxspec.decoding.inputs import checked_seeds, make_sampling_inputs
from jaxspec.engine.models import Models
from jaxspec.engine.plans import PoolOptions, device_memory, paged_plan
from jaxspec.engine.sequence import Settings
from jaxspec.errors import PlanError, whole_number
from jaxspec.parallel.mesh import DATA, axis_size
from jaxspec.plan import (
    MAX_BATCH,
    MAX_CONTEXT,
    Plan,
    Tree,
    check_model_types,
    default_tree,
    derive_plan,
)
from jaxspec.protocols import Draft, Target
from jaxspec.sampling.parameters import Sampling
from jaxspec.sampling.seeds import prompt_seeds, sample_seeds
from jaxspec.text.messages import plain
from jaxspec.text.prompts import encode_prompts
from jaxspec.text.reasoning import final_tag
from jaxspec.text.records import Prompt
from jaxspec.text.stop_strings import StopStrings, listed_strings
from pallas_kernels import Kernels
from pallas_kernels.batch_invariant import round_up

MAX_SAMPLES = 2**16
CALL_SNAPSHOTS = 4
"""The most large snapshots that a closed call keeps. Prompts that share a prefix are seldom far apart."""


def context_limit(target: Target, draft: Draft | None) -> tuple[int, str]:
    """Return the largest `max_context` for these models and, for messages, whose limit it is."""
    limits = [(target.spec.max_context, "the target's"), (MAX_CONTEXT, "jaxspec's")]
    if draft is not None and draft.spec.max_context is not None:
        limits.append((draft.spec.max_context, "the draft's"))
    return min(limits, key=lambda limit: limit[0])


def context_bucket(tokens: int) -> int:
    """Round a context length up to a bucket, so that requests of similar size share a program."""
    return max(256, 1 << (tokens - 1).bit_length()) if tokens <= 4096 else round_up(tokens, 4096)


def prompt_ids(
    target: Target, draft: Draft | None, prompts: str | Sequence[Prompt], *template: Any
) -> list[list[int]]:
    """Check the models, and encode the prompts as token ids. A single string is one prompt.

    `template` holds the chat template arguments of `encode_prompts`.
    """
    check_model_types(target, draft)
    return encode_prompts(target, [prompts] if isinstance(prompts, str) else prompts, *template)


def checked_top(target: Target, top_logprobs: Any) -> int | None:
    most = min(MAX_TOP_LOGPROBS, target.spec.vocab_size)
    return None if top_logprobs is None else whole_number("top_logprobs", top_logprobs, 0, most)


def call_plan(plan: Plan, settings: Sequence[Settings]) -> Plan:
    """Give a dense plan the paged cache that a closed call of these sequences needs."""
    sampled = not all(x.is_plain_greedy for x in settings)
    scores = any(x.forced is not None for x in settings)
    constraints = len({x.automaton for x in settings} - {None})
    options = PoolOptions(sampled, scores, min(plan.batch + 1, CALL_SNAPSHOTS), None, constraints)
    paged = paged_plan(plan, options, *device_memory(plan))
    return dataclasses.replace(paged, constrained=True) if constraints else paged


def _holds_lists(values: Any) -> bool:
    """Whether a value for the stops is a list, or an array, with the stops of each prompt."""
    if not isinstance(values, list | tuple):
        return getattr(values, "ndim", 0) > 1
    lists = list | tuple | range | set | frozenset
    return any(x is None or isinstance(x, lists) or getattr(x, "ndim", 0) for x in values)


@dataclasses.dataclass(frozen=True)
class Request:
    """Prompts as token ids, and how to decode them. The fields are the arguments of `generate`."""

    target: Target
    draft: Draft | None
    prompts: list[list[int]]
    max_new_tokens: Any
    sampling: Any = None
    backend: str | Kernels = "auto"
    seed: Any = None
    stop_ids: Iterable[Any] | None = None
    stop_strings: str | Sequence[Any] = ()
    n: int | None = None
    top_logprobs: int | None = None
    constraint: Any = None

    @functools.cached_property
    def models(self) -> Models:
        return Models(self.target, self.draft)

    def replace(self, **changes: Any) -> "Request":
        return dataclasses.replace(self, **changes)

    def _for_each_prompt(self, name: str, given: Any, is_list: bool) -> list[Any]:
        if is_list and len(given) != len(self.prompts):
            raise PlanError(
                f"{name} has {len(given)} values. Pass one value, or one for each of the "
                f"{len(self.prompts)} prompts."
            )
        return list(given) if is_list else [given] * len(self.prompts)

    def samplings(self) -> list[Sampling | None]:
        return self._for_each_prompt(
            "sampling", self.sampling, isinstance(self.sampling, list | tuple)
        )

    def seeds(self) -> list[int]:
        """Return each prompt's `seed`, or else its default seed. Greedy decoding needs none."""
        seed = self.seed
        if seed is None:
            seed = 0 if self.sampling is None else prompt_seeds(self.prompts)
        return checked_seeds(len(self.prompts), seed).tolist()

    def budgets(self) -> list[int | None]:
        """Return each prompt's `max_new_tokens`. None means the rest of the context."""
        given = plain(self.max_new_tokens)
        listed = self._for_each_prompt(
            "max_new_tokens", given, isinstance(given, list | tuple | range)
        )
        return [None if x is None else whole_number("max_new_tokens", x, 0) for x in listed]

    def _stops(self, name: str) -> list[Any]:
        """Return each prompt's stops. A single row, as a tokenizer returns it, is for all prompts."""
        given = getattr(self, name)
        if (is_list := _holds_lists(given)) and len(given) == 1:
            given, is_list = given[0], False
        return self._for_each_prompt(name, given, is_list)

    def _samples(self) -> int:
        return 1 if self.n is None else whole_number("n", self.n, 1, MAX_SAMPLES)

    def slots(self, batch: int | None, default: int | None = None) -> int:
        """Return the number of slots to plan for. `generate`'s `batch` is only an upper limit."""
        count = len(self.prompts) * self._samples()
        replicas = axis_size(self.target.spec.mesh, DATA)
        if batch is None and default is None and count > MAX_BATCH:
            raise PlanError(
                f"{count:,} sequences are too many for one batch. Pass batch={MAX_BATCH:,} or less."
            )
        if batch is None:
            batch = MAX_BATCH if default is None else default * replicas
        return min(whole_number("batch", batch, 1, MAX_BATCH), round_up(count, replicas))

    def plan(self, batch: int, tree: Tree | None = None, trace: bool = False) -> Plan:
        """Make the plan of a round of `batch` sequences, each long enough for any prompt and its budget."""
        if not self.prompts:
            raise PlanError("prompts is empty. Pass at least one prompt.")
        limit, owner = context_limit(self.target, self.draft)
        # With no budget, a draft with a shorter context would cut the target's output short.
        needed = self.check_context(
            limit, owner, 1 if limit == context_limit(self.target, None)[0] else limit
        )
        context = limit if None in self.budgets() else min(context_bucket(needed), limit)
        if tree is None and any(getattr(x, "rule", None) == "rejection" for x in self.samplings()):
            tree = default_tree(None if self.draft is None else self.draft.spec, batch, chain=True)
        options: dict[str, Any] = {"batch": batch, "backend": self.backend, "trace": trace}
        options |= {"max_context": context, "weight_bytes": self.models.weight_bytes()}
        return derive_plan(self.target, self.draft, tree, **options)

    def check_context(self, limit: int, owner: str, unlimited: int) -> int:
        """Return the longest context that a prompt needs with its budget, or raise if it is beyond `limit`.

        A prompt without a budget needs `unlimited` more tokens.
        """
        budgets = self.budgets()
        needs = [
            len(prompt) + (unlimited if budget is None else budget)
            for prompt, budget in zip(self.prompts, budgets, strict=True)
        ]
        if (needed := max(needs, default=0)) > limit:
            length = len(self.prompts[index := needs.index(needed)])
            fix = f", or pass max_new_tokens={limit - length} or less" if length < limit else ""
            raise PlanError(
                f"Prompt {index} has {length} tokens, which with max_new_tokens={budgets[index]} is "
                f"beyond {owner} context of {limit}. Shorten the prompt{fix}."
                f"{self.target.spec.advice_beyond(limit)}"
            )
        return needed

    def settings(self, plan: Plan, trace: bool = False) -> list[Settings]:
        """Check what the plan has not, and list the settings of each sequence, prompt by prompt."""
        top, samples = checked_top(self.target, self.top_logprobs), self._samples()
        rows = zip(
            self.prompts,
            self.budgets(),
            self.seeds(),
            self.samplings(),
            self._stops("stop_ids"),
            self._stops("stop_strings"),
            self._for_each_prompt(
                "constraint", self.constraint, isinstance(self.constraint, list | tuple)
            ),
            strict=True,
        )
        checked: dict[tuple[int, ...], Settings] = {}  # most prompts share the very same objects
        settings = []
        for index, (prompt, budget, seed, *rules) in enumerate(rows):
            if (key := tuple(map(id, rules))) not in checked:
                checked[key] = self._checked_rules(plan, *rules)
            shared = checked[key]
            most = plan.max_context - len(prompt) if budget is None else budget
            if (least := int(shared.sampling.min_new_tokens if shared.sampling else 0)) > most:
                raise PlanError(
                    f"min_new_tokens={least} is above the {most} tokens that "
                    f"max_new_tokens={budget} allows. Pass min_new_tokens={most} or less."
                )
            own: dict[str, Any] = {
                "prompt": prompt,
                "budget": most,
                "index": index,
                "trace": bool(trace),
            }
            own |= {"top_logprobs": top, "has_siblings": samples > 1}
            if shared.automaton and (tokenizer := self.target.tokenizer):
                tag = final_tag(tokenizer, prompt)
                own["start_state"] = start_state(rules[-1], shared.automaton, tag)
            seeds = [seed] if self.n is None else sample_seeds(seed, samples)
            settings += [
                dataclasses.replace(shared, seed=x, sample=i, **own) for i, x in enumerate(seeds)
            ]
        return settings

    def _checked_rules(
        self, plan: Plan, sampling: Any, stop_ids: Any, strings: Any, constraint: Any
    ) -> Settings:
        """Check a prompt's sampling, stops and constraint, and return them as an empty prompt's settings."""
        mask = make_sampling_inputs(plan, self.target, sampling, 0, stop_ids).stop_mask
        stop_strings = None
        if strings := listed_strings(strings):
            least = int(sampling.min_new_tokens if sampling else 0)
            stop_strings = StopStrings(strings, self.target.tokenizer, least)
        stops, automaton = frozenset(np.flatnonzero(mask).tolist()), None
        if constraint is not None:
            automaton = checked_automaton(constraint, self.target, sampling, stops)
        return Settings([], 0, sampling, 0, stops, stop_strings, automaton=automaton)
