import pytest

import jaxspec
from jaxspec import PlanError, Sampling, Tree, generate
from tests.support import add_tokenizer, bits, golden_copy, plain, scripted_chain, tiny_target

IDS = [9, 8, 7]
SPREAD = Sampling(temperature=0, frequency_penalty=50)  # so that no word repeats


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = golden_copy(tmp_path_factory.mktemp("words"), "target", num_hidden_layers=1)
    return jaxspec.load_target(add_tokenizer(folder), weights="random")


@pytest.mark.slow
def test_a_string_ends_the_output_wherever_the_rounds_fall(target):
    """F1: inside a round, across two rounds, and across two stretches."""
    full = plain(target, IDS, 50, sampling=SPREAD)
    draft = scripted_chain([IDS + full.tokens], 4, 4)
    for end in (2, 4, 6, 7, 41, 42, 50):
        string = target.tokenizer.decode(full.tokens[end - 2 : end])
        assert " " in string
        options = {"sampling": SPREAD, "stop_strings": ["never", string]}
        out = plain(target, IDS, 50, draft=draft, tree=Tree(4), trace=True, **options)
        assert bits(out) == (full.tokens[:end], full.logprobs[:end], "stop")
        assert out.text == full.text[: full.text.index(string)]
        assert sum(out.accepted_at) == sum(out.drafted)
        assert len(out.rounds) == out.num_rounds == -(-(end - 1) // 5)
        alone = plain(target, IDS, 50, **options)
        assert (bits(alone), alone.text) == (bits(out), out.text)


def test_rows_end_apart_and_the_minimum_length_holds_a_string_back(target):
    prompts, options = [IDS, [20, 30]], {"max_new_tokens": 30, "stop_ids": ()}
    full = generate(target, prompts, sampling=SPREAD, **options)
    string = target.tokenizer.decode(full[0].tokens[2:4])
    for least, length in ((3, 4), (4, 30)):
        sampling = Sampling(temperature=0, frequency_penalty=50, min_new_tokens=least)
        first, second = generate(target, prompts, sampling=sampling, stop_strings=string, **options)
        assert first.tokens == full[0].tokens[:length]
        assert second == full[1]


def test_strings_that_can_never_match_are_refused(target):
    for strings, message in (
        ("", "not empty"),
        ([""], "not empty"),
        ([5], "holds 5"),
        ("</s>", "stop_ids"),
    ):
        with pytest.raises(PlanError, match=message):
            generate(target, [IDS], stop_strings=strings)
    with pytest.raises(PlanError, match=r"tokenizer\.json"):
        generate(tiny_target(), [IDS], stop_strings="a")
