"""lm-evaluation-harness on local tasks, with jaxspec and with its transformers backend."""

import pytest

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCS = [
    {"question": "What colour is a ripe banana?", "choices": ["blue", "yellow"], "answer": 1},
    {
        "question": "How many legs has a dog?",
        "choices": ["four", "nine", "none at all"],
        "answer": 0,
    },
    {
        "question": "Which sea lies between Africa and Italy?",
        "choices": ["the Baltic", "the Mediterranean"],
        "answer": 1,
    },
]


@pytest.mark.hub
@pytest.mark.exhaustive
def test_the_answers_equal_those_of_the_transformers_backend():
    harness, datasets = pytest.importorskip("lm_eval"), pytest.importorskip("datasets")
    from jaxspec.lm_eval import JaxspecLM

    def task(kind, metric, **fields):
        return {
            "task": kind,
            "output_type": kind,
            "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(DOCS)},
            "test_split": "test",
            "doc_to_text": "Question: {{question}}\nAnswer:",
            "doc_to_target": "{{choices[answer]}}",
            "metric_list": [{"metric": metric}],
        } | fields

    def responses(model, **options):
        limits = {"until": [".", "<|im_start|>"], "max_gen_toks": 16}
        tasks = [
            task("multiple_choice", "acc", doc_to_choice="choices", doc_to_target="answer"),
            task("generate_until", "exact_match", generation_kwargs=limits),
            task(
                "loglikelihood_rolling", "word_perplexity", doc_to_text="", doc_to_target="question"
            ),
        ]
        samples = harness.simple_evaluate(model, tasks=tasks, bootstrap_iters=0, **options)[
            "samples"
        ]
        return {kind: [r[0] for x in rows for r in x["resps"]] for kind, rows in samples.items()}

    model = JaxspecLM(NAME, "bundled", "float32", max_length=256)
    for options in ({}, {"apply_chat_template": True}):
        ours = responses(model, **options)
        theirs = responses(
            "hf", model_args={"pretrained": NAME, "dtype": "float32"}, device="cpu", **options
        )
        assert ours["generate_until"] == theirs["generate_until"]
        assert all(ours["generate_until"])
        assert ours["loglikelihood_rolling"] == pytest.approx(
            theirs["loglikelihood_rolling"], abs=2e-3
        )
        for (total, greedy), wanted in zip(
            ours["multiple_choice"], theirs["multiple_choice"], strict=True
        ):
            assert (total, greedy) == (pytest.approx(wanted[0], abs=2e-3), wanted[1])
