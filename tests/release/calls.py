"""The calls whose results a release freezes, and that every later version must repeat.

They use public names only, so that this file runs against any release.
"""

import argparse
import dataclasses
import inspect
from unittest import mock

import jaxspec
from jaxspec import Recipe, Sampling, Tree, cli, plots, protocols

PROMPTS = [[1, 9, 20, 7, 7, 30], [5], [12, 6] * 35]
DECODING = {
    "greedy": {},
    "one seed": {"sampling": Sampling(temperature=0.8), "seed": 7},
    "filters and penalties": {
        "sampling": Sampling(top_k=12, top_p=0.9, min_p=0.02, repetition_penalty=1.3),
        "seed": [0, 1, 2**32 - 1],
    },
    "rejection": {"sampling": Sampling(rule="rejection"), "seed": 3, "tree": Tree(3)},
}
RUNS = {
    "dspark-muon": ("dspark", {"optimiser": "muon", "block_size": 3, "anchors": 4, "layers": 1}),
    "eagle3-adam": ("eagle3", {"unroll": 2, "vocab_size": 24}),
}
STEPS, INTERRUPTED_AT = 6, 3


def decode(target, draft, case):
    """The tokens and log-probabilities of `PROMPTS`, and the proposals of each round."""
    options = {"tree": Tree(3, 2, 6)} | DECODING[case]
    out = jaxspec.generate(
        target, PROMPTS, draft=draft, max_new_tokens=12, stop_ids=(), trace=True, **options
    )
    return [
        {"tokens": c.tokens, "logprobs": c.logprobs, "proposals": [r.tokens for r in c.rounds]}
        for c in out
    ]


def train(target, folder, run):
    kind, shape = RUNS[run]
    recipe = Recipe(intermediate_size=8, batch=2, length=12, learning_rate=0.01, **shape)
    prompts = [[1, token] for token in range(5, 15)]
    options = {"prompts": prompts, "steps": STEPS, "save_seconds": 0, "progress": False}
    return jaxspec.train_draft(target, folder, draft=kind, recipe=recipe, **options)


def results(target, draft):
    """One of everything that a user can pickle."""
    options = {"draft": draft, "tree": Tree(3), "max_new_tokens": 6, "trace": True}
    plan = jaxspec.make_plan(target, draft, Tree(3), batch=1, max_context=16)
    state = jaxspec.prefill(plan, target, draft, [[1, 9]], [2])
    info = jaxspec.step(plan, target, draft, state)[1]
    return {
        "completion": jaxspec.generate(target, "w9 w20", **options),
        "pieces": list(jaxspec.stream(target, "w9 w20", **options)),
        "round": info._make(x.tolist() for x in info),
        "settings": [Tree(3, 2, 6), Sampling(top_p=0.5), Recipe(layers=2, taps=[1])],
        "sizes": dict(plan.sizes),
        "buffers": dict(plan.buffers),
        "specs": [target.spec, draft.spec],
        "errors": [jaxspec.PlanError("a"), jaxspec.CheckpointError("b")],
    }


def public_objects():
    """What docs/api.md lists, with the types that it links to."""
    found = {f"jaxspec.{name}": getattr(jaxspec, name) for name in jaxspec.__all__}
    found |= {f"jaxspec.plots.{name}": getattr(plots, name) for name in plots.__all__}
    own_draft = ("BufferSpec", "Committed", "Context", "Draft", "DraftSpec", "Proposal")
    return found | {f"jaxspec.protocols.{name}": getattr(protocols, name) for name in own_draft}


def parameters(function):
    """Each parameter's kind and default, by name and in order."""
    if isinstance(function, type) and issubclass(function, Exception):
        return {}
    return {
        name: [p.kind.name, None if p.default is p.empty else repr(p.default)]
        for name, p in inspect.signature(function).parameters.items()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }


def members(kind):
    if not isinstance(kind, type):
        return []
    fields = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return sorted(name for name in {*fields, *vars(kind)} if not name.startswith("_"))


def flags():
    """Every argument of every subcommand."""
    parsers = []

    def capture(parser, *_):
        parsers.append(parser)
        raise SystemExit

    with mock.patch.object(argparse.ArgumentParser, "parse_args", capture):
        try:
            cli.main([])
        except SystemExit:
            (commands,) = (action.choices for action in parsers[0]._actions if action.choices)
    return {
        command: {
            (action.option_strings or [action.dest])[-1]: {
                "action": type(action).__name__,
                "nargs": action.nargs,
                "type": action.type and action.type.__name__,
                "default": action.default,
                "choices": list(action.choices or ()),
            }
            for action in parser._actions
        }
        for command, parser in commands.items()
    }
