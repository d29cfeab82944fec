import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxspec
from jaxspec.protocols import Context
from tests.support import tiny_target

DRAFT = jaxspec.load_draft("ngram", tiny_target(weights="abstract"))
PLAN = jaxspec.make_plan(
    tiny_target(weights="abstract"), DRAFT, jaxspec.Tree(5), batch=1, max_context=40
)


@jax.jit
def _propose(tokens, lengths):
    return DRAFT.propose(PLAN, None, {}, Context(tokens, lengths, None))[0].tokens[0]


def propose(text):
    tokens = np.resize(text, (1, PLAN.size("capacity")))  # dead slots repeat the text, as a decoy
    return _propose(tokens, np.array([len(text) - 1])).tolist()


def test_examples():
    assert propose([1, 2, 3, 4, 5, 6, 7, 8, 9, 2, 0, 1, 2]) == [3, 4, 5, 6, 7]
    assert propose([1, 2, 1, 2]) == [1, 2, 1, 2, 1]
    assert propose([1, 2, 3]) == [-1] * 5


@settings(max_examples=200)
@given(st.lists(st.integers(0, 3), min_size=2, max_size=40))
def test_the_longest_then_latest_match_is_continued(text):
    matches = [
        (size, end)
        for size in range(1, 5)
        for end in range(size, len(text))
        if text[end - size : end] == text[-size:]
    ]
    assert propose(text) == ((text[max(matches)[1] :] * 5)[:5] if matches else [-1] * 5)
