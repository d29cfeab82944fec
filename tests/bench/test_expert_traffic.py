import pytest

import jaxspec
from jaxspec.bench.expert_traffic import further_expert_bytes
from jaxspec.engine.request import Request
from tests.support import exhaustive, prompt, slow, tiny_target
from tests.targets.families import tiny_family

ONE_EXPERT = 3 * 32 * 32 * 2


@pytest.mark.parametrize(("batch", "more"), [exhaustive(1, 0), slow(64, 3)])
def test_a_round_is_counted_as_reading_each_chosen_expert_once(batch, more):
    """One token chooses three of the six experts, and many tokens choose them all."""
    target = tiny_family("qwen3_moe", num_hidden_layers=1)
    request = Request(target, None, [prompt(3, seed) for seed in range(batch)], 4)
    assert further_expert_bytes(request, request.plan(batch)) == more * ONE_EXPERT


def test_a_dense_model_runs_no_round_for_it(compilations):
    target = tiny_target(weights="abstract")
    request = Request(target, jaxspec.load_draft("ngram", target), [prompt(3)], 4)
    assert (further_expert_bytes(request, request.plan(1)), compilations) == (0, [])
