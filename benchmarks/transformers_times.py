"""transformers with a static cache and `torch.compile`, in a process of its own, for `qwen3_8b_times.py`."""

import importlib.util
import json
import statistics
import subprocess
import sys
import time

TOKENS = 128


class Transformers:
    """It compiles in the background. Without the `oracles` extra, every figure is None."""

    def __init__(self, source, context, batches=(1,)):
        self._process, self._ready = None, False
        if importlib.util.find_spec("torch") and importlib.util.find_spec("transformers"):
            command = [sys.executable, __file__, json.dumps([source, context, batches])]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen(command, text=True, **pipes)

    def _answer(self):
        for line in self._process.stdout:
            if line.startswith("= "):
                return float(line[2:])
        print("transformers failed, as shown above. Its figures are left out.", file=sys.stderr)
        self._process = None
        return None

    def wait(self):
        if self._process and not self._ready:
            self._ready = self._answer() is not None

    def _ask(self, *request):
        self.wait()
        if self._process is None:
            return None
        print(*request, file=self._process.stdin, flush=True)
        return self._answer()

    def step_ms(self, batch):
        return self._ask("step", batch)

    def prefill_seconds(self, length):
        return self._ask("prefill", length)


def serve(source, context, batches):
    """Time what each line of the input names. A config stands for random weights."""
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

    print("=", sum(map(step_ms, batches)), flush=True)  # all is compiled
    for name, size in map(str.split, sys.stdin):
        measure = {"step": step_ms, "prefill": prefill_seconds}[name]
        print("=", statistics.median(measure(int(size)) for _ in range(3)), flush=True)


if __name__ == "__main__":
    serve(*json.loads(sys.argv[1]))
