"""Reinforcement learning in miniature: sample groups of rollouts, take a step, and swap the weights in.

python examples/rollouts.py

The reward is for short answers. To keep the example small, the "trainer" is an evolution strategy on the
final norm's weight. A real one would differentiate the rollouts' log-probabilities, and pass its own
tensors to `update_weights` in the same way.
"""

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file

import jaxspec

MODEL, NAME = "HuggingFaceTB/SmolLM2-135M-Instruct", "model.norm.weight"
PROMPTS = ["Name a colour.", "What is two plus two?"]
OPTIONS = {"sampling": jaxspec.Sampling(temperature=0.8), "n": 4, "max_new_tokens": 24}

target = jaxspec.load_target(MODEL)
weight = np.asarray(load_file(hf_hub_download(MODEL, "model.safetensors"))[NAME], np.float32)
random = np.random.default_rng(0)

with jaxspec.Engine(target, batch=8, max_context=256) as engine:
    for step in range(2):
        noise, rewards = random.normal(scale=0.05, size=weight.shape), []
        for sign in (1, -1):
            engine.update_weights({NAME: weight + sign * noise})
            groups = engine.generate(PROMPTS, seed=step, **OPTIONS)
            rewards.append(-np.mean([len(rollout.tokens) for group in groups for rollout in group]))
        weight = weight + np.sign(rewards[0] - rewards[1]) * noise

        # `sampling_logprobs` is the behaviour policy. `score` gives `logprobs` again, bit for bit, so
        # an importance ratio differs from 1 only once the weights have changed.
        rollout = groups[0][0]
        same = engine.score(PROMPTS[:1], [rollout.tokens])[0].logprobs == rollout.logprobs
        print(f"Step {step}: best reward {max(rewards):.1f}, scored as generated: {same}")
        print(
            f"  {rollout.text!r} was sampled with log-probability {sum(rollout.sampling_logprobs):.2f}"
        )
