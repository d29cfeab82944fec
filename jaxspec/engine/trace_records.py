"""`trace_records`: a flat record for each token that the draft proposed."""

from collections.abc import Iterable, Iterator
from typing import Any

from jaxspec.engine.completion import Completion, Round
from jaxspec.errors import PlanError


def trace_records(completions: Completion | Iterable[Any]) -> list[dict[str, Any]]:
    """Return a dict for each proposed token of traced completions, ready for `pandas.DataFrame`.

    docs/tracing.md describes the keys.

    Args:
        completions: What `generate(..., trace=True)` returned: one completion, a list, or lists of samples.
    """
    return [
        {"completion": index, "round": number} | record
        for index, completion in enumerate(_flattened(completions))
        for number, round in enumerate(completion.rounds or ())
        for record in _records(completion, round)
    ]


def _flattened(given: Any) -> Iterator[Completion]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        for part in given:
            yield from _flattened(part)
    elif not isinstance(given, Completion):
        raise PlanError(f"{given!r:.60} is not a Completion. Pass what generate returned.")
    elif given.rounds is None or any(round.position is None for round in given.rounds):
        raise PlanError(
            "A completion has no trace of its proposals. Generate it again with trace=True."
        )
    else:
        yield given


def _records(completion: Completion, round: Round) -> Iterator[dict[str, Any]]:
    assert round.position is not None
    assert round.draft_probabilities
    assert round.target_probabilities
    assert round.target_ranks
    depths, texts = [0], round.texts
    for node, parent in enumerate(round.parents[1:], 1):
        depths.append(depths[parent] + 1)
        position = round.position + depths[parent]
        reached = parent in round.path and position < len(completion.tokens)
        chosen = completion.tokens[position] if reached else None
        yield {
            "node": node,
            "parent": parent,
            "depth": depths[node],
            "position": position,
            "token": round.tokens[node],
            "text": texts[node],
            "draft_probability": round.draft_probabilities[node],
            "target_probability": round.target_probabilities[node],
            "target_rank": round.target_ranks[node],
            "reached": reached,
            "accepted": node in round.path,
            "output_token": chosen,
            "output_text": None if chosen is None else completion._spelt(chosen),
        }
