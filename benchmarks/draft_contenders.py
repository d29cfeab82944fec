"""The processes of `draft_beside_vllm.py`: jaxspec or vLLM on real weights, through its public API.

Each engine gives two functions. `complete(ids)` returns the new tokens, and `rounds()` counts all the rounds
so far. The second is not timed, because it is slow in vLLM.
"""

import json
import sys
import time

from engine_contenders import vllm_rounds
from timed_process import serve


def with_jaxspec(way, setup):
    import jaxspec
    from jaxspec.engine.request import context_bucket

    target = jaxspec.load_target(setup["target"], "bfloat16", progress=False)
    options = {"max_new_tokens": setup["max_new_tokens"]}
    if way != "plain":
        options["draft"] = jaxspec.load_draft(setup["draft"], target, progress=False)
        options["tree"] = jaxspec.Tree(setup["depth"]) if way == "chain" else None

    completions = []

    def complete(ids):
        completions.extend(jaxspec.generate(target, [ids], **options))
        return completions[-1].tokens

    by_length = sorted(setup["prompts"], key=len)
    longest = {context_bucket(len(ids) + setup["max_new_tokens"]): ids for ids in by_length}
    for ids in longest.values():  # each size of cache has programs of its own
        complete(ids)
    return complete, lambda: sum(completion.num_rounds for completion in completions)


def with_vllm(way, setup):
    import vllm

    speculation = {"model": setup["draft"], "method": setup["method"]}
    speculation["num_speculative_tokens"] = setup["depth"]
    sizes = [1, setup["depth"], setup["depth"] + 1, 64, 128, 256]  # the larger ones are for prefill
    engine = vllm.LLM(
        setup["target"],
        dtype="bfloat16",
        speculative_config=None if way == "plain" else speculation,
        max_model_len=max(map(len, setup["prompts"])) + setup["max_new_tokens"] + 64,
        max_num_seqs=1,
        kv_cache_memory_bytes=2**31,
        gpu_memory_utilization=0.05,  # other processes share the GPU
        compilation_config={"cudagraph_capture_sizes": sizes},
        disable_log_stats=way == "plain",
    )
    sampling = vllm.SamplingParams(temperature=0, max_tokens=setup["max_new_tokens"])
    steps = []

    def complete(ids):
        (result,) = engine.generate([{"prompt_token_ids": ids}], sampling, use_tqdm=False)
        steps.append(len(result.outputs[0].token_ids) - 1)
        return list(result.outputs[0].token_ids)

    return complete, lambda: sum(steps) if way == "plain" else vllm_rounds(engine)


def main(engine, way, setup):
    complete, rounds = {"jaxspec": with_jaxspec, "vLLM": with_vllm}[engine](way, setup)

    def decode_all():
        before, started = rounds(), time.perf_counter()
        outputs = list(map(complete, setup["prompts"]))
        seconds, tokens = time.perf_counter() - started, sum(map(len, outputs))
        accepted = (tokens - len(outputs)) / (rounds() - before)  # the prefill gives a first token
        return {"speed": tokens / seconds, "accepted": accepted, "outputs": outputs}

    for ids in setup["prompts"][:2]:
        complete(ids)
    serve(once=[decode_all])


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
