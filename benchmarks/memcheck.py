"""Decode up to the context limit through the kernels, for compute-sanitizer to watch.

    export XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async XLA_PYTHON_CLIENT_PREALLOCATE=false
    export XLA_FLAGS=--xla_gpu_enable_command_buffer=
    compute-sanitizer --target-processes application-only --padding 4096 --error-exitcode 1 \\
        python benchmarks/memcheck.py {smollm2,burst,pool,hybrid,kernels,overrun}

The sanitizer sees only allocations, and this allocator gives each array its own; under `platform`,
the planted overrun goes unseen. Each limit is chosen so that the headroom ends on the cache's last slot.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import qwen3_27b
from jax import lax

import jaxspec
from jaxspec import Tree
from pallas_kernels import mosaic
from pallas_kernels.self_check import check_kernels


def run_to_limit(target, draft, tree, prompts, limit):
    """Each prompt's tokens and log-probabilities, and its proposals."""
    options = {"batch": len(prompts), "max_context": limit, "backend": args.backend, "trace": True}
    plan = jaxspec.make_plan(target, draft, tree, **options)
    assert draft is None or plan.size("capacity") == limit + plan.size("headroom")
    tokens = np.array([np.resize(ids, limit) for ids in prompts])
    state = jaxspec.prefill(plan, target, draft, tokens, list(map(len, prompts)), stop_ids=())
    state = jaxspec.decode(plan, target, draft, state).to_host()
    assert set(state.finish_reasons()) == {"length"}
    return [
        (
            [x[row, state.output(row)].tolist() for x in (state.tokens, state.logprobs)],
            [
                x[row, : state.rounds[row]].tolist()
                for x in (state.traced_tokens, state.traced_parents)
            ],
        )
        for row in range(len(prompts))
    ]


def smollm2(args):
    """The real model with the n-gram draft, against plain decoding."""
    target, limit = jaxspec.load_target(args.target, "bfloat16"), args.slots - 8
    story = target.tokenizer.encode(
        "The ferry left at nine, and the gulls followed it out to sea. "
    )
    prompts = [np.resize(story, limit - room) for room in (1, 5, 12)]
    drafted = run_to_limit(target, jaxspec.load_draft("ngram", target), Tree(7), prompts, limit)
    plain = run_to_limit(target, None, None, prompts, limit)
    assert [text for text, _ in drafted] == [text for text, _ in plain]
    print(f"{len(prompts)} prompts equal plain decoding at the limit of {limit}")


def small_pair():
    """A target and an EAGLE-3 draft, on random weights."""
    shape = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "vocab_size": 4096}
    shape |= {"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 2048}
    config = shape | {"model_type": "qwen3", "num_hidden_layers": 2}
    target = jaxspec.load_target(config, "bfloat16", weights="random")
    eagle = config | {"architectures": ["Qwen3Eagle3Model"], "num_hidden_layers": 1}
    return target, jaxspec.load_draft(eagle, target, taps=[0, 1, 2], weights="random")


def burst(_):
    """Trees of topk 8 on the dense cache: seven long prompts, then seven at the limit."""
    target, draft = small_pair()
    tree, limit, rng = Tree(depth=5, topk=8), 1536 - 6, np.random.default_rng(0)
    for lengths in ([1500] * 7, [limit - room for room in (0, 1, 2, 2, 3, 5, 7)]):
        prompts = [rng.integers(4096, size=length) for length in lengths]
        for ids, together in zip(
            prompts, run_to_limit(target, draft, tree, prompts, limit), strict=True
        ):
            assert run_to_limit(target, draft, tree, [ids], limit) == [together]
        print(f"Outputs and proposals equal the solo runs for lengths {lengths}", flush=True)


def pool(_):
    """Trees of topk 8 in an engine whose pool runs full, with shared prefixes and prompts at the limit."""
    (target, draft), limit, rng = small_pair(), 1536 - 32, np.random.default_rng(0)
    shared = rng.integers(4096, size=512).tolist()
    lengths = [762, 763, 764, 765, 766, 767, 768, limit - 1, limit - 3, limit - 7]
    prompts = [shared + rng.integers(4096, size=length - 512).tolist() for length in lengths]
    options = {"max_new_tokens": [min(16, limit - n) for n in lengths], "stop_ids": ()}
    sizes = {"batch": 7, "max_context": limit, "cache_tokens": 6 * 256, "backend": args.backend}
    with jaxspec.Engine(target, draft=draft, tree=Tree(depth=5, topk=8), **sizes) as engine:
        engine.wait_until_compiled()
        assert engine.plan.size("capacity") == limit + engine.plan.size("headroom")
        out = engine.generate(prompts, top_logprobs=2, progress=False, **options)
        scores = engine.score(prompts, [completion.tokens for completion in out])
    plain = jaxspec.generate(target, prompts, batch=1, progress=False, **options)
    assert [(c.tokens, c.logprobs) for c in out] == [(c.tokens, c.logprobs) for c in plain]
    assert [score.logprobs for score in scores] == [c.logprobs for c in plain]
    print(
        f"{len(prompts)} prompts in a pool of 6 pages equal their plain solo runs, and so do their scores"
    )


def hybrid(_):
    """A small DeltaNet hybrid in NVFP4, whose prompts end at the limit, against plain decoding."""
    shape = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 4096}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 4}
    shape |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    target, limit = jaxspec.load_target(qwen3_27b.NVFP4 | shape, weights="random"), 512 - 8
    prompts = [np.resize([5, 6, 7], limit - room) for room in (1, 5, 12)]
    drafted = run_to_limit(target, jaxspec.load_draft("ngram", target), Tree(7), prompts, limit)
    plain = run_to_limit(target, None, None, prompts, limit)
    assert [text for text, _ in drafted] == [text for text, _ in plain]
    print(
        f"{len(prompts)} prompts of a hybrid in NVFP4 equal plain decoding at the limit of {limit}"
    )


def kernels(args):
    """Every kernel of the backend once, on the inputs of the check at first use."""
    plan = jaxspec.make_plan(small_pair()[0], batch=1, max_context=1, backend=args.backend)
    findings = check_kernels(plan.kernels)
    assert all(finding.passed for finding in findings), findings
    print(f"{len(findings)} checks of the {plan.backend} kernels passed")


def overrun(_):
    """Read nine rows from an array of eight, to show that the sanitizer can fail."""

    def copy(source, destination):
        row = lax.axis_index("row")
        destination[row] = mosaic.load(source.at[row], mosaic.row_layout(4096))

    shapes = {
        "out_type": jax.ShapeDtypeStruct((9, 4096), jnp.float32),
        "grid": (9,),
        "grid_names": ("row",),
    }
    mosaic.Launcher()(copy, "overrun", **shapes)(jnp.ones((8, 4096))).block_until_ready()


if __name__ == "__main__":
    cases = {case.__name__: case for case in (smollm2, burst, pool, hybrid, kernels, overrun)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--backend", choices=("pallas", "portable"), default="pallas")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--slots", type=int, default=512, help="of SmolLM2's cache: a multiple of 256"
    )
    args = parser.parse_args()
    cases[args.case](args)
