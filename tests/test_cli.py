import dataclasses
import importlib.metadata
import io
import json
import math
import os
import subprocess
import sys

import jax
import pytest

import jaxspec
import pallas_kernels
from jaxspec.cli import main
from tests.support import GOLDEN, TINY, add_tokenizer, golden_copy, plain

DSPARK = ["--target", GOLDEN / "target", "--draft", GOLDEN / "deepspec-dspark"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = golden_copy(tmp_path_factory.mktemp("cli"), "target", num_hidden_layers=1)
    return ["--target", add_tokenizer(folder), "--random-weights", "--max-new-tokens", 12]


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO())

    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        out, err = capsys.readouterr()
        return err if status == 2 else json.loads(out) if "--json" in arguments else out

    return run


def test_standard_input_and_a_system_message(command, tiny, monkeypatch):
    messages = [{"role": "system", "content": "w9"}, {"role": "user", "content": "w7 w8"}]
    reference = plain(jaxspec.load_target(tiny[1], weights="random"), messages, 12)
    monkeypatch.setattr(sys, "stdin", io.StringIO("w7 w8\n"))
    assert command("generate", *tiny, "--ignore-stop", "--system", "w9") == reference.text + "\n"
    assert "No prompt was given" in command("generate", *tiny, status=2)


@pytest.mark.slow
def test_a_chat_keeps_its_history_and_reuses_its_prefix(command, tiny, monkeypatch):
    requests, submit, system = [], jaxspec.Engine.submit, "w9 " * 70

    def recorded(engine, messages, **options):
        requests.append((list(messages), submit(engine, messages, **options)))
        return requests[-1][1]

    monkeypatch.setattr(jaxspec.Engine, "submit", recorded)
    monkeypatch.setattr(sys, "stdin", io.StringIO("w7\n\nw8\n"))
    printed = command("chat", *tiny, "--draft", "none", "--system", system)
    first, second = (request.result() for _, request in requests)
    assert printed == f"{first.text}\n{second.text}\n"
    assert [message["content"] for message in requests[1][0]] == [system, "w7", first.text, "w8"]
    assert second.cached_tokens == 64


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.startswith("jaxspec 0.")


def test_generate(command, tiny, tmp_path):
    target = jaxspec.load_target(tiny[1], weights="random")
    reference = plain(target, "w7 w8", 12)
    assert command("generate", "w7 w8", *tiny, "--ignore-stop") == reference.text + "\n"
    (tmp_path / "more.csv").write_text("id,prompt,text\na,w9,\nb,w7 w8,mine\n")
    out = command(
        "generate", "--prompts", tmp_path / "more.csv", *tiny, "--ignore-stop", "--json", "--trace"
    )
    assert (out[1]["tokens"], out[1]["logprobs"]) == (reference.tokens, reference.logprobs)
    assert [(record["id"], record["record_text"]) for record in out] == [("a", ""), ("b", "mine")]
    assert out[1]["rounds"][0]["tokens"][0] == reference.tokens[0]


@pytest.mark.slow
def test_sampling_flags(command, tiny):
    target = jaxspec.load_target(tiny[1], weights="random")
    arguments = ("generate", "w7", *tiny, "--ignore-stop", "--draft", "none", "--json")
    for flags, sampling in (
        (("--top-p", 0.9), jaxspec.Sampling(top_p=0.9)),
        (("--frequency-penalty", 3), jaxspec.Sampling(temperature=0, frequency_penalty=3)),
    ):
        reference = plain(target, "w7", 12, sampling=sampling, seed=5)
        assert command(*arguments, *flags, "--seed", 5)[0]["tokens"] == reference.tokens
    first, second = command(arguments[0], "w7", *arguments[1:], "--temperature", 9)
    assert first["tokens"] != second["tokens"]
    assert command(*arguments, "--stop", "w")[0]["finish_reason"] == "stop"


def test_plan_needs_configs_alone(command):
    configs = [a / "config.json" if not isinstance(a, str) else a for a in DSPARK]
    assert "round.features" in command("plan", *configs)
    out = command("plan", *configs, "--depth", 7, "--batch", 3, "--json")
    assert out["buffers"]["round.features"] == {
        "shape": [3, 8, 96],
        "dtype": "float32",
        "formula": "batch * nodes * features",
        "bytes": 3 * 8 * 96 * 4,
    }


def test_lossless_storage_lowers_the_planned_weights(command, tmp_path):
    (config := tmp_path / "config.json").write_text(
        json.dumps(TINY | {"hidden_size": 256, "intermediate_size": 256})
    )
    whole, packed = (
        command("plan", "--target", config, "--json", *x) for x in ([], ["--lossless"])
    )
    assert packed["weight_bytes"] < 0.85 * whole["weight_bytes"]


@pytest.mark.slow
def test_check_passes_and_can_fail(command, tiny, monkeypatch):
    """D2: a matmul that depends on the row count is found, with its position and gap."""
    arguments = ("check", "w7", "w8 w9", "w10", *tiny, "--batch", 2, "--ignore-stop")
    assert command(*arguments).startswith("Identical: 36 tokens")

    exact = pallas_kernels.XLA

    def matmul(x, weight, **options):
        return exact.matmul(x, weight, **options) * (1.001 if len(x) == 8 else 1)

    monkeypatch.setattr(pallas_kernels, "XLA", dataclasses.replace(exact, matmul=matmul))
    first, *_ = command(*arguments, "--json", status=1)["mismatches"]
    assert (first["prompt"], first["position"]) == (0, 1)
    assert first["top_two_gap"] > 0
    assert "the bits differ from position 1" in command(*arguments, status=1)


@pytest.mark.slow
def test_check_runs_in_a_checkout_that_is_not_installed(command, tiny, monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: version(name.replace("jaxspec", "missing"))
    )
    assert "jaxspec (not installed), jax" in command("check", "w7", *tiny)


@pytest.mark.slow
def test_check_finds_a_kernel_that_is_always_wrong(command, tiny, monkeypatch):
    """The output has equal bits all the same."""
    exact = pallas_kernels.XLA
    faults = {
        "add_norm": lambda *x: jax.tree.map(lambda y: y * 1.125, exact.add_norm(*x)),
        "topk_logprobs": lambda x, k: exact.topk_logprobs(x * (1 + 1e-4 * len(x)), k=k),
        "gated_norm": lambda *x, **options: exact.gated_norm(*x, **options) * math.nan,
    }
    monkeypatch.setattr(pallas_kernels, "XLA", dataclasses.replace(exact, name="faulty", **faults))
    report = command("check", "w7", *tiny, status=1)
    assert report.startswith("Identical")
    failed = [line.split()[0] for line in report.splitlines() if "FAILED" in line]
    assert failed == ["norm", "top-k", "DeltaNet"]
    assert f"jax {jax.__version__}" in report.splitlines()[-1]


@pytest.mark.slow
def test_bench_reports_consistent_figures(command, tiny):
    """J4."""
    out = command("bench", *tiny, "--context", 9, "--batch", 2, "--repeats", 1, "--json")
    plain, drafted = out["plain"], out["speculative"]
    assert (out["batch"], out["prompt_tokens"], out["random_weights"]) == (2, 9, True)
    assert plain["accepted_length"] == 1
    assert plain["tokens_per_second"] == pytest.approx(2000 / plain["round_ms"])
    assert out["break_even_accepted_length"] == pytest.approx(
        drafted["round_ms"] / plain["round_ms"]
    )
    assert out["speedup"] == pytest.approx(
        drafted["accepted_length"] / out["break_even_accepted_length"]
    )
    text = command("bench", *tiny, "--context", 9, "--batch", 2, "--repeats", 1)
    for phrase in (
        "on random weights",
        "compile time",
        "first token",
        "bandwidth limit",
        "breaks even",
    ):
        assert phrase in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate"], "No prompt"),
        (["generate", "hi", "--target", "./nowhere"], "./nowhere does not exist"),
        (["generate", "hi", "--target", GOLDEN / "deepspec-dspark"], "architectures"),
        (["generate", "hi", *DSPARK, "--depth", 8], "Pass depth=7 or less"),
        (["generate", "hi", *DSPARK], "no tokenizer.json"),
        (["generate", "", *DSPARK], "Prompt 0 is empty"),
        (["generate", "--prompts", "absent.txt"], "absent.txt cannot be read"),
        (["plan", *DSPARK, "--memory-gb", 0.001], "does not fit in 1.00 MB"),
        (["plan", *DSPARK, "--memory-gb", "nan"], "nan"),
        (["generate", "hi", "--template-variables", '["a"]'], "is not a JSON object"),
        (["generate", "hi", "--prompt-field", "text"], "Pass --prompts FILE"),
        (["plan", *DSPARK, "--batch", 0], "batch=0"),
        (["plan", *DSPARK, "--backend", "pallas"], "cannot run here"),
        (["check", *DSPARK, "--max-new-tokens", 600], "context of 512"),
        (["generate", "hi", "--top-p", 2], "top_p=2.0 is out of bounds"),
        (["check", *DSPARK, "--rule", "rejection"], "does not keep the tokens"),
        (["plan", "--target", GOLDEN / "target", "--draft", "mtp"], "has no MTP head"),
        (["check", "--draft", "none"], "Pass one as --draft"),
        (["bench", "a", "b", "--batch", 1], "cannot hold"),
    ],
)
def test_bad_input_gives_one_line(command, arguments, message):
    (line,) = command(*arguments, status=2).splitlines()
    assert line.startswith("jaxspec: error: ")
    assert message in line


@pytest.mark.slow
def test_the_command_keeps_its_compiled_programs(tiny, tmp_path):
    def run(**settings):
        environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
        environment |= {"XDG_CACHE_HOME": str(tmp_path), **settings}
        environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        arguments = [sys.executable, "-m", "jaxspec", "generate", "w7", *map(str, tiny)]
        subprocess.run(arguments, env=environment, check=True)
        return list(tmp_path.glob("jaxspec/compiled/*-cache"))

    assert not run(JAX_ENABLE_COMPILATION_CACHE="false")
    assert run()
