"""A request: the prompts of one call with its settings, and the plan that they need."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from jaxspec.errors import PlanError, whole_number
from jaxspec.parallel.mesh import DATA, axis_size
from jaxspec.plan import (
    MAX_BATCH,
    MAX_CONTEXT,
    Plan,
    Tree,
    check_model_types,
    default_tree,
    make_plan,
)
from jaxspec.protocols import Draft, Target
from jaxspec.sampling.parameters import Sampling
from jaxspec.sampling.seeds import prompt_seeds
from jaxspec.text.messages import plain
from jaxspec.text.prompts import encode_prompts
from jaxspec.text.records import Prompt
from pallas_kernels import Kernels
from pallas_kernels.batch_invariant import round_up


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


@dataclasses.dataclass(frozen=True)
class Request:
    """Prompts as token ids, and how to decode them. The fields are the arguments of `generate`."""

    target: Target
    draft: Draft | None
    prompts: list[list[int]]
    max_new_tokens: Any
    sampling: Sampling | None = None
    backend: str | Kernels = "auto"
    seed: Any = None
    stop_ids: Iterable[int] | None = None
    stop_strings: str | Sequence[str] = ()

    def replace(self, **changes: Any) -> "Request":
        return dataclasses.replace(self, **changes)

    def seeds(self) -> Any:
        """Return `seed`, or else each prompt's default seed. Greedy decoding needs none."""
        if self.seed is not None:
            return self.seed
        return 0 if self.sampling is None else prompt_seeds(self.prompts)

    def budgets(self) -> list[int | None]:
        """Return each prompt's `max_new_tokens`. None means the rest of the context."""
        given, count = plain(self.max_new_tokens), len(self.prompts)
        listed = given if isinstance(given, list | tuple | range) else [given] * count
        if len(listed) != count:
            raise PlanError(
                f"max_new_tokens has {len(listed)} values. Pass one whole number, or one for each "
                f"of the {count} prompts."
            )
        return [None if x is None else whole_number("max_new_tokens", x, 0) for x in listed]

    def slots(self, batch: int | None) -> int:
        """Return the number of slots to plan for. `generate`'s `batch` is only an upper limit."""
        count = len(self.prompts)
        most = MAX_BATCH if batch is None else whole_number("batch", batch, 1, MAX_BATCH)
        if batch is None and count > most:
            raise PlanError(
                f"{count:,} prompts are too many for one batch. Pass batch={most:,} or less."
            )
        return min(most, round_up(count, axis_size(self.target.spec.mesh, DATA)))

    def plan(self, batch: int, tree: Tree | None = None, trace: bool = False) -> Plan:
        """Make a plan with `batch` slots, each large enough for any prompt and its budget."""
        if not self.prompts:
            raise PlanError("prompts is empty. Pass at least one prompt.")
        context, sampling = self._context(), self.sampling
        least = int(sampling.min_new_tokens) if isinstance(sampling, Sampling) else 0
        for prompt, budget in zip(self.prompts, self.budgets(), strict=True):
            if least > (most := context - len(prompt) if budget is None else budget):
                raise PlanError(
                    f"min_new_tokens={least} is above the {most} tokens that "
                    f"max_new_tokens={budget} allows. Pass min_new_tokens={most} or less."
                )
        if tree is None and getattr(sampling, "rule", None) == "rejection":
            tree = default_tree(None if self.draft is None else self.draft.spec, batch, chain=True)
        options: dict[str, Any] = {"batch": batch, "backend": self.backend, "trace": trace}
        return make_plan(self.target, self.draft, tree, max_context=context, **options)

    def _context(self) -> int:
        """Choose the plan's `max_context`, or raise if some prompt cannot fit with its budget."""
        (limit, owner), budgets = context_limit(self.target, self.draft), self.budgets()
        # With no budget, a draft with a shorter context would cut the target's output short.
        unlimited = 1 if limit == context_limit(self.target, None)[0] else limit
        needs = [
            len(prompt) + (unlimited if budget is None else budget)
            for prompt, budget in zip(self.prompts, budgets, strict=True)
        ]
        if (needed := max(needs)) > limit:
            length = len(self.prompts[index := needs.index(needed)])
            fix = f", or pass max_new_tokens={limit - length} or less" if length < limit else ""
            raise PlanError(
                f"Prompt {index} has {length} tokens, which with max_new_tokens={budgets[index]} is "
                f"beyond {owner} context of {limit}. Shorten the prompt{fix}."
            )
        return limit if None in budgets else min(context_bucket(needed), limit)
