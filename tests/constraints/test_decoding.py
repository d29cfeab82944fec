"""Constrained outputs are valid, and a draft, a batch or an engine changes none of their bits."""

import math
import re

import pytest

import jaxspec
from jaxspec import Constraint, Engine, PlanError, Sampling, Tree
from jaxspec.engine import plans
from tests.constraints.schemas import SCHEMAS
from tests.constraints.test_automata import validate
from tests.server import checkpoint
from tests.support import any_draft, bits, exhaustive, mesh, slow, tiny_target

CLOSING = '"]},'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoint.write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def target(folder):
    return jaxspec.load_target(folder, weights="random")


def generate(target, constraints, **options):
    """Sample with a bias towards ending, since random weights would seldom close a string."""
    ends = [*target.tokenizer.encode(CLOSING, False), checkpoint.END]
    sampling = Sampling(
        top_p=0.99, logit_bias=dict.fromkeys(ends, 3.0), rule=options.pop("rule", "shared")
    )
    options = {"sampling": sampling, "max_new_tokens": 150, "batch": 4, "progress": False} | options
    return jaxspec.generate(
        target, ["the tide"] * len(constraints), constraint=constraints, **options
    )


@pytest.mark.slow
def test_two_hundred_samples_are_valid_and_equal_plain_decoding(target):
    schemas = [schema for schema in SCHEMAS.values() for _ in range(10)]
    constraints = [x for schema in SCHEMAS.values() for x in [Constraint(json_schema=schema)] * 10]
    drafted = generate(target, constraints, draft=any_draft("dflash", target), tree=Tree(3, 2, 6))
    assert list(map(bits, drafted)) == list(map(bits, generate(target, constraints)))
    ended = [
        (x.text, schema)
        for x, schema in zip(drafted, schemas, strict=True)
        if x.finish_reason == "stop"
    ]
    assert len(ended) > 170
    assert {x.finish_reason for x in drafted} <= {"stop", "length"}
    for text, schema in ended:
        validate(text, schema)


@pytest.mark.parametrize(
    ("kind", "tree", "rule"),
    [
        exhaustive("model", Tree(3), "rejection"),
        slow("dflash", Tree(3, 2, 6), "shared"),
        exhaustive("eagle3", Tree(3, 2, 6), "shared"),
        exhaustive("dspark", Tree(3), "rejection"),
    ],
)
def test_the_draft_proposes_only_what_the_constraint_allows(target, kind, tree, rule):
    constraint = Constraint(regex=(regex := r"([0-4]\+[5-9]-){8}"))
    outputs = generate(
        target, [constraint] * 4, draft=any_draft(kind, target), tree=tree, rule=rule, trace=True
    )
    assert all(re.fullmatch(regex, output.text) for output in outputs)
    records = [x for x in jaxspec.trace_records(outputs) if x["position"] < 32]
    assert len(records) > 20
    assert all(x["text"] in ("01234", "+", "56789", "-")[x["position"] % 4] for x in records)
    if kind in ("model", "dflash"):  # the others' reduced vocabularies lack some of these tokens
        assert all(x["accepted"] for x in records if x["reached"] and x["position"] % 2)


def test_greedy_decoding_takes_the_likeliest_allowed_token(target):
    letters = [chr(x) for x in range(ord("A"), ord("Z") + 1)]
    outputs = generate(target, [Constraint(choices=letters), None] * 2, sampling=None)
    first = outputs[1].logprobs[0]
    assert outputs[0].logprobs[0] < first
    banned = Sampling(
        temperature=0,
        logit_bias={
            x: -math.inf
            for x in range(target.spec.vocab_size)
            if target.tokenizer.decode([x]) not in letters
        },
    )
    forced = generate(target, [Constraint(regex="a"), None] * 2, sampling=[None, banned] * 2)[1]
    assert outputs[0].tokens == [forced.tokens[0], checkpoint.END]


def test_a_model_may_think_first(target):
    constraint, script = Constraint(choices=["A", "B"], reasoning=True), checkpoint.dictated()
    script["logit_bias"] = {int(token): x for token, x in script["logit_bias"].items()}
    prompts = ["the", "the<think>\n", "the<think></think>\n\n", "the"]
    constraints = [constraint] * 3 + [Constraint(choices=["A", "B"])]
    options = {"sampling": Sampling(**script), "chat_template": False, "max_new_tokens": 150}
    texts = [x.text for x in jaxspec.generate(target, prompts, constraint=constraints, **options)]
    assert [text[:-1] for text in texts] == ["<think>\nHm.\n</think>\n\n"] * 2 + [""] * 2
    assert {text[-1] for text in texts} <= {"A", "B"}


def test_a_banned_token_leads_into_no_dead_end(target):
    c = target.tokenizer.encode("c", False)[0]
    sampling = Sampling(logit_bias={c: -math.inf})
    outputs = generate(target, [Constraint(choices=["abc", "xy"])] * 8, sampling=sampling)
    assert {output.text for output in outputs} == {"xy"}
    with pytest.raises(PlanError, match="cannot spell"):
        generate(target, [Constraint(regex="abc")], sampling=sampling)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constraint": {"type": "string"}}, "is not a Constraint"),
        ({"constraint": [None] * 3}, "constraint has 3 values"),
        ({"stop_ids": ()}, "ends with a stop token"),
        ({"sampling": Sampling(min_new_tokens=2)}, "Leave out min_new_tokens"),
    ],
)
def test_settings_that_conflict_with_a_constraint_are_refused(target, options, message):
    with pytest.raises(PlanError, match=message):
        jaxspec.generate(
            target, "the", max_new_tokens=4, **{"constraint": Constraint(regex="a")} | options
        )


def test_a_constraint_needs_a_tokenizer():
    with pytest.raises(PlanError, match="needs the target's tokenizer"):
        jaxspec.generate(tiny_target(), [[1]], constraint=Constraint(regex="a"))


@pytest.mark.slow
def test_an_engine_mixes_more_constraints_than_it_holds_with_free_and_traced_requests(
    target, monkeypatch
):
    monkeypatch.setattr(plans, "MAX_AUTOMATA", 2)
    constraints = [
        Constraint(regex=f"[a-f]{{{n}}}[0-9]+") if n % 4 else None for n in range(1, 9)
    ] * 2
    sampling = {"sampling": Sampling(), "max_new_tokens": 40}
    alone = generate(target, constraints, seed=list(range(16)), **sampling)
    with Engine(
        target, draft=any_draft("ngram", target), tree=Tree(2), batch=3, max_context=256
    ) as engine:
        assert engine.plan.size("automata") == 2
        handles = [
            engine.submit("the tide", constraint=x, seed=seed, trace=seed in (0, 5), **sampling)
            for seed, x in enumerate(constraints)
        ]
        handles[2].cancel()
        results = [handle.result() for handle in handles]
        assert not +engine._worker.scheduler.runner.automata._users
    del results[2], alone[2]
    assert list(map(bits, results)) == list(map(bits, alone))
    assert results[0].rounds[0].position == 1


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_mesh_follows_constraints(folder, target):
    sharded = jaxspec.load_target(folder, weights="random", mesh=mesh(2, 1))
    constraints = [Constraint(regex=f"[a-f]{{{n}}}") for n in range(3, 9)]
    outputs = generate(
        sharded, constraints, draft=any_draft("dflash", sharded), tree=Tree(3), trace=True
    )
    assert [len(re.fullmatch("[a-f]+", x.text)[0]) for x in outputs] == list(range(3, 9))
    assert list(map(bits, outputs)) == list(map(bits, generate(sharded, constraints)))
