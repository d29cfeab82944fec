"""Run an exported draft in vLLM and in jaxspec, and compare their accepted lengths.

    python benchmarks/vllm_exports.py DRAFT_FOLDER PROMPT_FILES...

It needs a GPU and vLLM 0.26, which reads the folder as it is. Both engines decode the same token ids
greedily, with a chain of the draft's default depth. A wrong export leaves the text right, and shows
only in the accepted length. The exit status is 1 if the two differ by more than 5%, or if jaxspec's
is below 1.4, where a broken export would not stand out.
"""

import argparse
import os
import sys

from engine_contenders import vllm_rounds

import jaxspec
from jaxspec.text.prompt_files import read_prompts
from jaxspec.text.prompts import encode_prompts

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the engines share the GPU
os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("draft")
parser.add_argument("files", nargs="+")
parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--max-new-tokens", type=int, default=256)
args = parser.parse_args()

target = jaxspec.load_target(args.target, "bfloat16")
draft = jaxspec.load_draft(args.draft, target)
prompts = encode_prompts(target, [prompt for file in args.files for prompt in read_prompts(file)])
depth = draft.spec.default_depth


def accepted_length(outputs, rounds):
    """The tokens for each round. An output's first token comes from its prefill."""
    return sum(len(tokens) - 1 for tokens in outputs) / rounds


def in_jaxspec():
    options = {"draft": draft, "tree": jaxspec.Tree(depth), "max_new_tokens": args.max_new_tokens}
    done = jaxspec.generate(target, prompts, batch=32, progress=False, **options)
    return accepted_length([c.tokens for c in done], sum(c.num_rounds for c in done))


def in_vllm():
    import vllm

    method = draft.spec.name.lower().replace("-", "")
    engine = vllm.LLM(
        args.target,
        dtype="bfloat16",
        speculative_config={"model": args.draft, "method": method, "num_speculative_tokens": depth},
        max_model_len=max(map(len, prompts)) + args.max_new_tokens + depth + 1,
        max_num_seqs=32,
        kv_cache_memory_bytes=2**31,
        gpu_memory_utilization=0.05,
        enforce_eager=True,  # nothing is timed
        disable_log_stats=False,
    )
    sampling = vllm.SamplingParams(temperature=0, max_tokens=args.max_new_tokens)
    done = engine.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
    return accepted_length([result.outputs[0].token_ids for result in done], vllm_rounds(engine))


theirs, ours = in_vllm(), in_jaxspec()
print(
    f"{args.draft}: {draft.spec.name}, depth {depth}, {len(prompts)} prompts. Accepted length: "
    f"jaxspec {ours:.3f}, vLLM {theirs:.3f} ({theirs / ours - 1:+.1%})"
)
sys.exit(ours < 1.4 or abs(theirs / ours - 1) > 0.05)
