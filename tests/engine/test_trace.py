"""The probabilities and ranks of a trace, its records, and their plots."""

import dataclasses
import math
import re

import numpy as np
import pytest

import jaxspec
from jaxspec import PlanError, Sampling, Tree, plots
from jaxspec.engine.completion import Completion, Round, Timings
from tests.display.test_html import HOSTILE, parsed
from tests.support import (
    any_draft,
    exhaustive,
    paths,
    plain,
    prompt,
    similar_model,
    slow,
    tiny_target,
)


@pytest.mark.parametrize("tree", [slow(Tree(3, 2, 6)), exhaustive(Tree(3))])
def test_a_trace_has_both_models_probabilities_for_every_proposal(tree):
    target, ids = tiny_target(dtype="float32"), prompt(9)
    options = {"sampling": Sampling(temperature=0.5), "seed": 1, "tree": tree, "trace": True}
    out = plain(target, ids, 12, draft=any_draft("model", target), **options)
    contexts = [
        out.tokens[: x.position] + list(path)
        for x in out.rounds
        for path in paths(x.tokens, x.parents)[1:]
    ]
    records = jaxspec.trace_records(out)

    def scores(model):
        return jaxspec.score(model, [ids] * len(contexts), contexts, top_logprobs=20)

    for record, own, drafts in zip(
        records, scores(target), scores(similar_model(target)), strict=True
    ):
        assert record["position"] == len(own.tokens) - 1
        assert math.log(record["target_probability"]) == pytest.approx(own.logprobs[-1], abs=1e-9)
        assert math.log(record["draft_probability"]) == pytest.approx(drafts.logprobs[-1], abs=1e-4)
        ranked = [*own.top_logprobs[-1], record["token"]]
        assert min(record["target_rank"], 21) == ranked.index(record["token"]) + 1
        assert record["reached"] == (own.tokens[:-1] == out.tokens[:-1][: record["position"]])
        assert record["accepted"] == (own.tokens == out.tokens[: len(own.tokens)])
    assert {record["accepted"] for record in records if record["reached"]} == {False, True}


def traced():
    """Two rounds. The first accepts one of two siblings, and the budget cuts the second short."""
    first = [1, 2, 3, 4, 1], [-1, 0, 0, 1, 2], 1, [0, 1], 1
    values = [None, 0.9, 0.05, 0.85, 0.5], [None, 0.5, 0.25, 0.125, 0.75], [None, 1, 2, 3, 1]
    second = [1, 2, 3], [-1, 0, 1], 1, [0, 1], 3, [None, 0.95, 0.3], [None, 0.5, 0.5], [None, 1, 1]
    rounds = [Round(*first, *values, _tokenizer=HOSTILE), Round(*second, _tokenizer=HOSTILE)]
    output = [1, 2, 1, 2], "<script>&amp;" * 2, [math.log(0.5)] * 4, [False, True] * 2
    return Completion(*output, "length", 1.5, 2, [2], Timings(0, 0, 0), rounds, _tokenizer=HOSTILE)


def test_records_say_which_proposals_had_a_chance_and_what_took_their_place():
    records = jaxspec.trace_records([[traced()], [traced()]])
    assert [x["completion"] for x in records] == [0] * 6 + [1] * 6
    assert [
        (x["position"], x["reached"], x["accepted"], x["output_text"]) for x in records[:6]
    ] == [
        (1, True, True, "&amp;"),
        (1, True, False, "&amp;"),
        (2, True, False, "<script>"),
        (2, False, False, None),
        (3, True, True, "&amp;"),
        (4, False, False, None),
    ]
    for given, message in (
        (dataclasses.replace(traced(), rounds=None), "trace=True"),
        ("text", "not a Completion"),
    ):
        with pytest.raises(PlanError, match=message):
            jaxspec.trace_records(given)


def test_the_pictures_show_the_values_on_hover():
    titles = [title.text for title in parsed(traced().rounds[0]).iter("title")]
    assert titles[:2] == ["'<script>', id 1", "'&amp;', id 2, draft 0.9, target 0.5 (rank 1)"]
    spans = list(parsed(traced())[0])
    assert "".join(span.text for span in spans) == traced().text
    assert (
        spans[2]
        .get("title")
        .endswith("rejected ' a very long token', id 4, draft 0.85, target 0.125 (rank 3)")
    )
    assert re.findall("accepted|rejected", spans[1].get("title")) == ["accepted", "rejected"]


def test_the_plots_count_only_proposals_that_were_reached():
    records = jaxspec.trace_records(traced())
    by_position = plots.acceptance_by_position(records, bins=2).lines[0].get_xydata()
    np.testing.assert_allclose(by_position, [[1.5, 0.5], [3, 1]])
    np.testing.assert_allclose(
        plots.calibration(records, bins=2).lines[0].get_xydata(), [[0.05, 0], [0.9, 2 / 3]]
    )
    with pytest.raises(ValueError, match="no draft_probability"):
        plots.calibration([x | {"draft_probability": None} for x in records])
    with pytest.raises(ValueError, match=r"no records of jaxspec\.trace_records"):
        plots.calibration([traced()])
    plots.pyplot.close("all")
