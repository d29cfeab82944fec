"""Speculative decoding in JAX, with exactly the output of plain decoding.

>>> target = jaxspec.load_target("HuggingFaceTB/SmolLM2-135M-Instruct")
>>> draft = jaxspec.load_draft("ngram", target)
>>> print(jaxspec.generate(target, "Why is the sky blue?", draft=draft, max_new_tokens=64).text)
"""

from jaxspec.completion import Completion
from jaxspec.decoding.loop import decode, step
from jaxspec.decoding.prefill import prefill
from jaxspec.decoding.state import State
from jaxspec.errors import CheckpointError, PlanError
from jaxspec.generation import generate
from jaxspec.loading.draft import load_draft
from jaxspec.loading.target import load_target
from jaxspec.plan import Plan, Tree, make_plan
from jaxspec.sampling import Sampling
from jaxspec.saving import save
from jaxspec.streaming import Piece, stream
from jaxspec.training.recipe import Recipe
from jaxspec.training.train import train_draft
from jaxspec.trials import sweep
from jaxspec.tuning import tune
from jaxspec.xla_options import compiler_options

__all__ = [
    "CheckpointError",
    "Completion",
    "Piece",
    "Plan",
    "PlanError",
    "Recipe",
    "Sampling",
    "State",
    "Tree",
    "compiler_options",
    "decode",
    "generate",
    "load_draft",
    "load_target",
    "make_plan",
    "prefill",
    "save",
    "step",
    "stream",
    "sweep",
    "train_draft",
    "tune",
]
