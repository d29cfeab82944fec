import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec
from jaxspec import PlanError, generate, make_plan
from jaxspec.runtime.program import Program
from jaxspec.text.prompts import encode_prompts
from tests.support import (
    add_tokenizer,
    block_draft,
    golden_copy,
    padded,
    plain,
    prompt,
    tiny_target,
)


@pytest.mark.parametrize("sampled", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.slow
def test_one_bucket_compiles_once(compilations, sampled):
    """J2."""
    target = tiny_target(intermediate_size=40 + sampled)  # a shape that no other test has compiled
    draft = block_draft(target)
    sampling = jaxspec.Sampling(temperature=1) if sampled else None
    (first,) = generate(target, [prompt(3)], draft=draft, sampling=sampling, max_new_tokens=5)
    assert first.timings.compile > 0
    assert compilations
    compilations.clear()
    for call in range(20):
        options = {"max_new_tokens": 1 + call, "stop_ids": range(call % 3), "seed": call}
        if sampled:
            options["sampling"] = jaxspec.Sampling(
                temperature=call / 10, top_k=call, top_p=1 - call / 40
            )
        (out,) = generate(target, [prompt(1 + 11 * call)], draft=draft, **options)
        assert out.timings.compile == 0
    assert not compilations


@pytest.mark.slow
def test_the_core_keeps_its_inputs_and_generate_holds_one_cache(monkeypatch):
    """J3."""
    target = tiny_target(max_position_embeddings=16384)
    plan = make_plan(target, batch=1, max_context=16384)
    state = jaxspec.prefill(plan, target, None, *padded([prompt(5)]))
    runs = [jaxspec.decode(plan, target, None, state, 6) for _ in range(2)]
    jax.tree.map(np.testing.assert_array_equal, *runs)

    addresses, real = [], Program.__call__

    def call(program, *arguments):
        result = real(program, *arguments)
        if isinstance(result, dict):
            addresses.append(result["target.kv"].unsafe_buffer_pointer())
            assert (
                program.wait().memory_analysis().temp_size_in_bytes < result["target.kv"].nbytes / 2
            )
        return result

    monkeypatch.setattr(Program, "__call__", call)
    generate(target, [prompt(70)], stop_ids=range(0, 64, 8))
    assert len(addresses) >= 5
    assert len(set(addresses)) == 1


def test_the_loop_is_one_while_with_no_callback():
    target, draft = tiny_target(), block_draft(tiny_target())
    plan = make_plan(target, draft, batch=1, max_context=64)
    state = jax.eval_shape(lambda: jaxspec.prefill(plan, target, draft, *padded([prompt(5)])))
    (call,) = jax.make_jaxpr(lambda s: jaxspec.decode(plan, target, draft, s))(state).eqns
    *setup, loop = call.params["jaxpr"].eqns
    assert loop.primitive.name == "while"
    assert all(
        out.aval.size <= plan.batch for eqn in setup for out in eqn.outvars
    )  # only the budgets
    assert "callback" not in str(call)


def test_prompts_come_as_text_messages_or_ids(tmp_path):
    target = jaxspec.load_target(add_tokenizer(golden_copy(tmp_path, "target")))
    ids = [1, 3, 7, 8, 4]
    forms = ["w7 w8", [{"role": "user", "content": "w7 w8"}], ids, list(jnp.array(ids))]
    first, *others = generate(target, forms, max_new_tokens=5, stop_ids=())
    assert others == [first] * 3
    assert first.text == " " + target.tokenizer.decode(first.tokens)
    assert first.rounds is None

    raw = {"chat_template": False, "max_new_tokens": 5}
    lone = generate(target, "<s> user w7 w8 assistant", stop_ids=[first.tokens[1]], **raw)
    assert lone.tokens == first.tokens[:2]
    assert lone.text == " " + target.tokenizer.decode(first.tokens[:1])
    assert generate(target, []) == []
    assert encode_prompts(target, np.array([ids])) == [ids]


NESTED = functools.reduce(lambda inner, _: [inner], range(2000), [])
TWO_AT_LEAST = jaxspec.Sampling(min_new_tokens=2)
ALL_BANNED = jaxspec.Sampling(logit_bias=dict.fromkeys(range(64), -np.inf))


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], []], {}, "Prompt 1 is empty"),
        ("", {}, "Prompt 0 is empty"),
        ([[1, 64]], {}, "id 64"),
        ([[-1]], {}, "id -1"),
        ([[1.5]], {}, "id 1.5"),
        ([1, 2, 3], {}, "inside another list"),
        ([{"role": "user", "content": "hi"}], {}, "inside another list"),
        (None, {}, "Pass a string, a list"),
        ("text", {}, "no tokenizer.json"),
        ([[1]], {"stop_ids": [64]}, "stop_ids holds the id 64"),
        ([[1]], {"stop_ids": ["</s>"]}, "stop_ids has the dtype"),
        ([[1]], {"max_new_tokens": -1}, "max_new_tokens=-1"),
        ([[1]], {"max_new_tokens": 2.5}, "max_new_tokens=2.5"),
        ([[1]], {"draft": "ngram"}, "load_draft"),
        ([[1]], {"template_variables": ["a"]}, r"template_variables=\['a'\].*Pass a dict"),
        pytest.param("word " * 2_000_000, {}, "beyond the limit of 8,192", id="10 MB"),
        ([[{"role": "user", "content": NESTED}]], {}, "nested beyond the limit of 100"),
        ([[1]], {"stop_ids": range(64), "sampling": TWO_AT_LEAST}, "holds every token"),
        ([[1]], {"n": 0}, "n=0"),
        ([[1]], {"top_logprobs": 21}, "top_logprobs=21.*0 to 20"),
        ([[1], [2]], {"sampling": [None]}, "sampling has 1 values"),
        ([[1], [2]], {"sampling": [None, 0.7]}, "sampling=0.7 is not a Sampling"),
        ([[1], [2]], {"stop_ids": [[3], [4], [5]]}, "stop_ids has 3 values"),
        ([[1]], {"sampling": jaxspec.Sampling(logit_bias={64: 1})}, "logit_bias holds the id 64"),
        ([[1]], {"sampling": ALL_BANNED}, "bans every token"),
    ],
)
def test_bad_requests_are_refused_before_any_work(prompts, options, message, compilations):
    target = tiny_target()
    compilations.clear()
    with pytest.raises(PlanError, match=message):
        generate(target, prompts, **options)
    assert not compilations


def test_a_copy_with_other_metadata_compiles_nothing(compilations):
    copy = tiny_target(transformers_version="4.0.0", _name_or_path="copy", eos_token_id=7)
    reference = plain(tiny_target(), prompt(9), 5)
    compilations.clear()
    assert plain(copy, prompt(9), 5) == reference
    assert not compilations


def test_weights_of_another_dtype_are_named():
    target = jax.tree.map(lambda x: x.astype(np.float32), tiny_target())
    with pytest.raises(PlanError, match=r"weight .* is float32, but .* loaded in bfloat16"):
        generate(target, [[1]], max_new_tokens=2)


def test_abstract_weights_do_not_run():
    with pytest.raises(PlanError, match="Abstract weights cannot run"):
        generate(tiny_target(weights="abstract"), [[1]])


def test_importing_is_light():
    program = (
        "import sys, jax; from flax import nnx\n"
        "before, loaded = dict(jax.config.values), set(sys.modules)\n"
        "import jaxspec\n"
        "assert before.items() <= jax.config.values.items()\n"
        "heavy = {'torch', 'transformers', 'tokenizers', 'huggingface_hub', 'jax.experimental.pallas'}\n"
        "assert not heavy & (set(sys.modules) - loaded)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
