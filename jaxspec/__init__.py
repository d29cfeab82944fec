"""Speculative decoding in JAX, with exactly the output of plain decoding.

>>> target = jaxspec.load_target("HuggingFaceTB/SmolLM2-135M-Instruct")
>>> draft = jaxspec.load_draft("ngram", target)
>>> print(jaxspec.generate(target, "Why is the sky blue?", draft=draft, max_new_tokens=64).text)
"""

from jaxspec import nn as nn
from jaxspec._moved import forward_released_names
from jaxspec.bench.sweep import sweep
from jaxspec.bench.tune import tune
from jaxspec.conformance.draft import check_draft
from jaxspec.conformance.target import check_target
from jaxspec.constraints.constraint import Constraint
from jaxspec.decoding.loop import decode, step
from jaxspec.decoding.prefill import prefill
from jaxspec.decoding.state import State
from jaxspec.engine.completion import Completion
from jaxspec.engine.engine import Engine
from jaxspec.engine.generation import generate
from jaxspec.engine.handle import RequestHandle
from jaxspec.engine.scoring import Score, score
from jaxspec.engine.streaming import Piece, stream
from jaxspec.engine.trace_records import trace_records
from jaxspec.errors import CheckpointError, EngineError, PlanError, TrainingError
from jaxspec.loading.draft import load_draft
from jaxspec.loading.saving import save
from jaxspec.loading.target import load_target
from jaxspec.plan import Plan, Tree, make_plan
from jaxspec.runtime.xla_options import compiler_options
from jaxspec.sampling.parameters import Sampling
from jaxspec.targets.custom import CustomTarget
from jaxspec.training.recipe import Recipe
from jaxspec.training.train import train_draft

forward_released_names()

__all__ = [
    "CheckpointError",
    "Completion",
    "Constraint",
    "CustomTarget",
    "Engine",
    "EngineError",
    "Piece",
    "Plan",
    "PlanError",
    "Recipe",
    "RequestHandle",
    "Sampling",
    "Score",
    "State",
    "TrainingError",
    "Tree",
    "check_draft",
    "check_target",
    "compiler_options",
    "decode",
    "generate",
    "load_draft",
    "load_target",
    "make_plan",
    "prefill",
    "save",
    "score",
    "step",
    "stream",
    "sweep",
    "trace_records",
    "train_draft",
    "tune",
]
