"""`sweep`, which times every tree at every batch size."""

import functools
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxspec.bench.timing import time_plan, timed_plan
from jaxspec.display.progress import progress_bar
from jaxspec.engine.request import Request, prompt_ids
from jaxspec.errors import PlanError
from jaxspec.plan import Tree
from jaxspec.protocols import Draft, Target
from jaxspec.runtime.devices import default_device
from jaxspec.sampling.parameters import Sampling
from jaxspec.text.records import Prompt
from pallas_kernels import Kernels


def _nonempty_list(name: str, values: Any) -> list[Any]:
    if not isinstance(values, Iterable) or not (values := list(values)):
        raise PlanError(f"{name}={values!r:.80} is not usable. Pass a list that is not empty.")
    return values


def sweep(
    target: Target,
    draft: Draft,
    prompts: str | Sequence[Prompt],
    trees: Iterable[Tree],
    *,
    batches: Iterable[int] | None = None,
    sampling: Sampling | None = None,
    max_new_tokens: int = 128,
    chat_template: bool | str = True,
    template_variables: Mapping[str, Any] | None = None,
    backend: str | Kernels = "auto",
    progress: bool = True,
) -> list[dict[str, Any]]:
    """Time each of `trees` at each batch size in `batches`, against plain decoding.

    The other arguments are those of `tune`. Every plan is checked before any is timed.

    Returns:
        One flat dict for each batch size and tree, ready for a data frame or for `jaxspec.plots`.

    Example:
        >>> pandas.DataFrame(sweep(target, draft, prompts, [Tree(depth) for depth in (1, 3, 7)]))
    """
    ids = prompt_ids(target, draft, prompts, chat_template, template_variables)
    if draft is None:
        raise PlanError("draft=None has no tree to try. Pass one from load_draft.")
    request = Request(target, draft, ids, max_new_tokens, sampling, backend)
    trees = _nonempty_list("trees", trees)
    sizes = _nonempty_list("batches", [None] if batches is None else batches)
    plans = [timed_plan(request, batch, tree) for batch in sizes for tree in trees]
    undrafted = request.replace(draft=None)
    plain_timing = functools.cache(lambda batch: time_plan(undrafted, timed_plan(undrafted, batch)))
    records = []
    with progress_bar("Timing", progress) as show:
        for done, plan in enumerate(plans, 1):
            plain, timing = plain_timing(plan.batch), time_plan(request, plan)
            speedup = timing.speed / plain.speed
            record = {
                "device": default_device().device_kind,
                "backend": plan.backend,
                "draft": draft.spec.name,
                **{name: getattr(plan, name) for name in ("depth", "topk", "nodes", "batch")},
                "context": round(statistics.fmean(map(len, ids))),
                "accepted_length": timing.accepted_length,
                "round_ms": timing.round_ms,
                "acceptance": timing.acceptance,
                "plain_ms": plain.round_ms,
                "tokens_per_second": plan.batch * timing.speed,
                "speedup": speedup,
            }
            records.append(record)
            show(done / len(plans), f"{plan.tree}, batch {plan.batch}: {speedup:.2f} times plain")
    return records
