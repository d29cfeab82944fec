"""The processes of `beside_vllm.py`: jaxspec or vLLM on random weights, through its public API.

Each engine gives a function `run(row, prompts, tokens)`, which decodes greedily past any stop token,
and returns the mean rounds of a sequence. `row` holds the fields of a `Row` of `beside_vllm.py`.
"""

import functools
import json
import sys
import time

import numpy as np
from timed_process import serve

SHORT, LONG = 8, 72
"""The tokens of the two calls whose difference gives the time of a round."""


@functools.cache
def load_target(source, lossless, weights="random"):
    import jaxspec

    storage = "lossless" if lossless else "checkpoint"
    return jaxspec.load_target(source, "bfloat16", storage=storage, weights=weights, progress=False)


def with_jaxspec(setup, work):
    import jax

    import jaxspec

    @functools.cache
    def models(draft, lossless):
        target = load_target(setup["target"], lossless)
        if draft is None:
            return target, {}
        options = {"storage": draft, "weights": "random", "progress": False}
        loaded = jaxspec.load_draft(setup["draft"], target, **options)
        return target, {"draft": loaded, "tree": jaxspec.Tree(setup["depth"])}

    @functools.cache
    def resident(context):
        engine = jaxspec.Engine(models(None, False)[0], batch=1, max_context=context + LONG)
        engine.wait_until_compiled()
        return engine

    def run(row, prompts, tokens):
        target, drafting = models(row["draft"], row["lossless"])
        options = {"max_new_tokens": tokens, "stop_ids": (), **drafting}
        if row["in_engine"]:
            done = resident(row["context"]).generate(prompts, **options)
        else:
            done = jaxspec.generate(target, prompts, **options)
        return np.mean([completion.num_rounds for completion in done])

    for row in work:  # so that the first call's time leaves out the loading
        jax.block_until_ready(models(row["draft"], row["lossless"]))
    return run


def vllm_rounds(engine):
    """Return the rounds that a vLLM engine has run with its draft, summed over the sequences."""
    return sum(m.value for m in engine.get_metrics() if m.name == "vllm:spec_decode_num_drafts")


def with_vllm(setup, work):
    """One vLLM engine has one draft or none, so all rows of `work` must agree on that."""
    import vllm

    (has_draft,) = {row["draft"] is not None for row in work}
    depth, batches = setup["depth"], {row["batch"] for row in work}
    rows = (depth, depth + 1) if has_draft else (1,)
    speculation = {
        "model": setup["draft"],
        "method": setup["method"],
        "num_speculative_tokens": depth,
    }
    engine = vllm.LLM(
        setup["target"],
        load_format="dummy",
        dtype="bfloat16",
        skip_tokenizer_init=True,
        language_model_only=setup["is_multimodal"],
        speculative_config=speculation if has_draft else None,
        max_model_len=max(row["context"] for row in work) + 512,
        max_num_seqs=max(batches),
        kv_cache_memory_bytes=setup["cache_bytes"],
        gpu_memory_utilization=0.05,  # other processes share the GPU
        compilation_config={
            "cudagraph_capture_sizes": sorted({b * r for b in batches for r in rows})
        },
        additional_config={"gdn_prefill_backend": "triton"},
        enable_prefix_caching=False,  # the calls repeat their prompts
        disable_log_stats=not has_draft,
    )

    def run(_, prompts, tokens):
        before = vllm_rounds(engine) if has_draft else 0
        sampling = vllm.SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False
        )
        engine.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
        return (vllm_rounds(engine) - before) / len(prompts) if has_draft else tokens - 1

    return run


def main(engine, setup, work):
    run = {"jaxspec": with_jaxspec, "vLLM": with_vllm}[engine](setup, work)
    fresh = np.random.default_rng(1)  # so that an engine's prefix cache never holds a prompt

    def timed(row, tokens):
        shape = row["batch"], row["context"]
        source = fresh if row["first_token"] else np.random.default_rng(0)
        prompts = source.integers(setup["vocab_size"], size=shape).tolist()
        started = time.perf_counter()
        rounds = run(row, prompts, tokens)
        return np.array([1e3 * (time.perf_counter() - started), rounds])

    def milliseconds(row):
        if row["first_token"]:
            return timed(row, 1)[0]
        extra_ms, extra_rounds = timed(row, LONG) - timed(row, SHORT)
        return extra_ms / extra_rounds

    def first_call_seconds():
        return warm_ups[0] / 1e3

    warm_ups = [milliseconds(row) for row in work]
    serve(milliseconds, once=[first_call_seconds])


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
