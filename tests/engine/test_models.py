"""A call reads its models' arrays once, for both its plan and its programs."""

import jax
import pytest

from jaxspec import generate, make_plan
from jaxspec.engine.request import Request
from tests.support import any_draft, bits, mesh, prompt, tiny_target


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("shape", [None, (1, 2)])
def test_a_calls_plan_counts_the_weights_as_make_plan_does(shape, tied):
    target = tiny_target(mesh=shape and mesh(*shape), tie_word_embeddings=tied)
    draft = any_draft("dspark", target)
    wanted = make_plan(target, draft, batch=1, max_context=64).weight_bytes
    assert Request(target, draft, [prompt(3)], 4).plan(1).weight_bytes == wanted


def test_a_call_flattens_its_target_once(monkeypatch):
    target, walks = tiny_target(), []
    generate(target, [prompt(3)], max_new_tokens=4)

    def counting(walk):
        def counted(tree, *arguments, **options):
            members = tree if isinstance(tree, tuple) else (tree,)
            walks.extend(x for x in members if isinstance(x, type(target)))
            return walk(tree, *arguments, **options)

        return counted

    for name in ("flatten", "leaves"):
        monkeypatch.setattr(jax.tree, name, counting(getattr(jax.tree, name)))
    generate(target, [prompt(3)], max_new_tokens=4)
    assert len(walks) == 1


def test_the_next_call_sees_a_weight_that_was_replaced():
    def decoded(target):
        return bits(generate(target, [prompt(3)], max_new_tokens=4)[0])

    target, other = jax.tree.map(lambda x: x, tiny_target()), tiny_target(seed=1)
    before = decoded(target)
    target.stack = other.stack
    assert before != decoded(target) == decoded(jax.tree.map(lambda x: x, target))
