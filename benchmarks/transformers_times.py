"""transformers with a static cache and `torch.compile`, in a process of its own, for `qwen3_8b_times.py`."""

import json
import sys
import time

from timed_process import TimedProcess, serve

TOKENS = 128


def start(source, context, batches=(1,)):
    """Start to compile. The process measures `step_ms` and `prefill_seconds`."""
    return TimedProcess("transformers", __file__, source, context, batches)


def main(source, context, batches):
    """A config as the `source` stands for random weights."""
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    maker = transformers.AutoModelForCausalLM
    if isinstance(source, dict):
        with torch.device(device):
            config = transformers.AutoConfig.for_model(**source)
            model = maker.from_config(config, dtype=torch.bfloat16).eval()
    else:
        model = maker.from_pretrained(source, dtype=torch.bfloat16).to(device)

    def prompts(batch, length):
        return torch.randint(model.config.vocab_size, (batch, length), device=device)

    def step_ms(batch):
        first = []

        def note_first_token(_, scores):
            if not first:
                scores[0, 0].item()  # waits for the prefill
                first.append(time.perf_counter())
            return scores

        tokens = prompts(batch, context)
        model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            logits_processor=transformers.LogitsProcessorList([note_first_token]),
            min_new_tokens=TOKENS + 1,
            max_new_tokens=TOKENS + 1,
            do_sample=False,
            cache_implementation="static",  # on a GPU, this makes `generate` compile its step
            compile_config=transformers.CompileConfig(dynamic=False),  # for each batch on its own
        )[0, -1].item()
        return 1e3 * (time.perf_counter() - first[0]) / TOKENS

    @torch.no_grad()
    def prefill_seconds(length):
        started = time.perf_counter()
        model(prompts(1, length), logits_to_keep=1).logits[0, 0, 0].item()
        return time.perf_counter() - started

    for batch in batches:
        step_ms(batch)
    serve(step_ms, prefill_seconds)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
