"""The subcommands. Each calls the library and formats the result as a `Report`.

A subcommand's docstring is its `--help` text.
"""

import dataclasses
import itertools
import json
import math
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxspec
from jaxspec.bench import benchmark
from jaxspec.bench import check as checking
from jaxspec.cli.printing import print_pieces
from jaxspec.display.tables import format_bytes, format_table
from jaxspec.engine.request import Request, context_limit
from jaxspec.errors import whole_number
from jaxspec.loading import bundled
from jaxspec.loading.lossless_storage import TargetStorage
from jaxspec.loading.source import TRAINING_RECORD
from jaxspec.loading.weights import WeightsMode
from jaxspec.plan import MAX_BATCH, MAX_CONTEXT
from jaxspec.protocols import Draft, Target
from jaxspec.sampling.parameters import FILTERS
from jaxspec.text.json_text import NestingError, parse_json
from jaxspec.text.messages import is_message
from jaxspec.text.prompt_files import read_prompts
from jaxspec.text.prompts import encode_prompts, labelled
from jaxspec.text.records import LabelledPrompt
from jaxspec.training.init import KINDS
from pallas_kernels.self_check import Finding

_SAMPLE_PROMPTS = (
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "A train covers 180 km in 2.5 hours. How far does it go in 4 hours? Show each step.",
    "Explain to a child why the sky is blue.",
    "List five things to check before a long bicycle trip.",
)


class Report(NamedTuple):
    """A subcommand's result: `data` for `--json`, and `text` otherwise."""

    data: Any
    text: str | None
    """None if the subcommand has already streamed its output."""
    failed: bool = False


def chosen_tree(args: Namespace) -> jaxspec.Tree | None:
    if (args.depth, args.topk, args.nodes) == (None, None, None):
        return None
    return jaxspec.Tree(args.depth, 1 if args.topk is None else args.topk, args.nodes)


def chosen_sampling(args: Namespace) -> jaxspec.Sampling | None:
    """Build a `Sampling` from the flags that were given, or return None if there are none."""
    names = [field.name for field in dataclasses.fields(jaxspec.Sampling)]
    given = {name: x for name, x in vars(args).items() if name in names and x is not None}
    if not given:
        return None
    # A filter or a rule implies sampling. Penalties and a minimum length also suit greedy decoding.
    given.setdefault("temperature", float(bool(given.keys() & {*FILTERS, "rule"})))
    return jaxspec.Sampling(**given)


def load_models(args: Namespace, weights: WeightsMode) -> tuple[Target, Draft | None]:
    storage: TargetStorage = "lossless" if args.lossless else "checkpoint"
    target = jaxspec.load_target(args.target, args.dtype, weights=weights, storage=storage)
    threshold = getattr(args, "confidence_threshold", None)
    if args.draft == "none":
        if threshold:
            raise ValueError("--confidence-threshold needs a DSpark draft. Pass one as --draft.")
        if args.quantise_draft:
            raise ValueError("--quantise-draft needs a draft. Pass one as --draft.")
        return target, None
    usual = "bundled" if args.target == bundled.TARGET else "ngram"
    draft = jaxspec.load_draft(
        usual if args.draft is None else args.draft,
        target,
        confidence_threshold=threshold,
        weights=weights,
        storage="fp8" if args.quantise_draft else "checkpoint",
    )
    return target, draft


def _random_prompts(target: Target, count: int, length: int) -> list[list[int]]:
    return np.random.default_rng(0).integers(target.spec.vocab_size, size=(count, length)).tolist()


def _file_prompts(args: Namespace) -> list[LabelledPrompt]:
    options = args.prompt_field, args.prompt_format
    if any(options) and not args.prompts:
        raise ValueError("--prompt-field and --prompt-format describe a file. Pass --prompts FILE.")
    return [prompt for path in args.prompts or () for prompt in read_prompts(path, *options)]


def _given_prompts(args: Namespace) -> list[LabelledPrompt]:
    return labelled([*args.prompt, *_file_prompts(args)])


def _with_system(prompt: LabelledPrompt, system: str) -> LabelledPrompt:
    given: Any = prompt.prompt
    messages = [{"role": "user", "content": given}] if isinstance(given, str) else list(given)
    if not all(is_message(x) and x["role"] != "system" for x in messages):
        raise ValueError(
            f"{prompt.place} is token ids, or has a system message. Leave out --system."
        )
    return dataclasses.replace(prompt, prompt=[{"role": "system", "content": system}, *messages])


def template_variables(args: Namespace) -> dict[str, Any]:
    try:
        variables = parse_json(args.template_variables or "{}")
    except NestingError as error:
        raise ValueError(f"--template-variables {error}. Flatten it.") from None
    except ValueError:
        variables = None
    if not isinstance(variables, dict):
        raise ValueError(
            f"--template-variables {args.template_variables:.80} is not a JSON object. Pass one, quoted."
        )
    return variables


def _prepare(args: Namespace, prompts: list[LabelledPrompt]) -> Request:
    """Load the models and tokenise the prompts. With no prompts, use a few built-in ones."""
    tree, sampling, variables = chosen_tree(args), chosen_sampling(args), template_variables(args)
    # Plan from the configs alone first, to refuse a bad tree before the weights are downloaded.
    smallest: dict[str, Any] = {"batch": 1, "max_context": 1, "memory_limit": math.inf}
    jaxspec.make_plan(*load_models(args, "abstract"), tree, backend=args.backend, **smallest)
    target, draft = load_models(args, "random" if args.random_weights else "checkpoint")
    if not prompts:
        prompts = labelled(_SAMPLE_PROMPTS if target.tokenizer else _random_prompts(target, 4, 16))
    if args.system is not None:
        if args.no_chat_template:
            raise ValueError("--system needs the chat template. Leave out --no-chat-template.")
        prompts = [_with_system(prompt, args.system) for prompt in prompts]
    ids = encode_prompts(target, prompts, not args.no_chat_template, variables)
    stop_ids = () if getattr(args, "ignore_stop", False) else None
    options = {"backend": args.backend, "seed": args.seed, "stop_ids": stop_ids}
    return Request(target, draft, ids, args.max_new_tokens, sampling, **options)


def _as_record(prompt: LabelledPrompt, completion: jaxspec.Completion) -> dict[str, Any]:
    """Put a record's other fields, such as `id`, before the completion's, renaming any that clash."""
    result = dataclasses.asdict(completion) | {"timings": completion.timings._asdict()}
    carried = {}
    for name, value in prompt.fields.items():
        key = name
        while key in result or (key != name and key in prompt.fields):
            key = f"record_{key}"
        carried[key] = value
    return carried | result


def generate(args: Namespace) -> Report:
    """Generate a completion for each prompt, or without any for the text on standard input."""
    is_piped = not (args.prompt or args.prompts or sys.stdin is None or sys.stdin.isatty())
    piped = sys.stdin.read().strip() if is_piped else ""
    if not (prompts := labelled([piped]) if piped else _given_prompts(args)):
        raise ValueError('No prompt was given. Pass one, as in: jaxspec generate "Hello"')
    request = _prepare(args, prompts).replace(stop_strings=args.stop)
    options: dict[str, Any] = {"tree": chosen_tree(args), "trace": args.trace, "batch": args.batch}
    options |= vars(request)
    if args.json:
        completions: Any = jaxspec.generate(**options)
        failed = any(c.finish_reason == "error" for c in completions)
        return Report(list(map(_as_record, prompts, completions)), None, failed)
    pieces = jaxspec.stream(**options)
    return Report(None, None, print_pieces(pieces, len(prompts), request.draft is not None))


def plan(args: Namespace) -> Report:
    """Show the shape and size of every buffer, without loading any weights."""
    target, draft = load_models(args, "abstract")
    default = min(2048, context_limit(target, draft)[0])
    context = default if args.max_context is None else args.max_context
    limit = math.inf if args.memory_gb is None else args.memory_gb * 1e9
    options = {"batch": args.batch, "max_context": context, "backend": args.backend}
    made = jaxspec.make_plan(target, draft, chosen_tree(args), memory_limit=limit, **options)
    data = {
        "backend": made.backend,
        "sizes": {name: size._asdict() for name, size in made.sizes.items()},
        "buffers": {
            name: {"shape": b.shape, "dtype": b.dtype, "formula": b.formula, "bytes": b.bytes}
            for name, b in made.buffers.items()
        },
        "buffer_bytes": made.buffer_bytes,
        "weight_bytes": made.weight_bytes,
    }
    return Report(data, str(made))


def check(args: Namespace) -> Report:
    """Check that speculative decoding is bit-identical to plain decoding on this machine."""
    if args.draft == "none":
        raise ValueError("check compares a draft with plain decoding. Pass one as --draft.")
    result = checking.check(_prepare(args, _given_prompts(args)), chosen_tree(args), args.batch)
    is_identical = not result.mismatches and not result.errors
    lines = [
        f"{'Identical' if is_identical else 'NOT identical'}: {result.tokens:,} tokens and "
        f"log-probabilities of {result.prompts} prompts, on the {result.backend} backend.",
        f"Accepted length {result.accepted_length:.2f} with {result.tree}{_caveat(args)}.",
    ]
    for m in result.mismatches:
        tokens = "are equal" if m.token_position is None else f"differ from {m.token_position}"
        lines.append(
            f"Prompt {m.prompt}: the bits differ from position {m.position}, and the tokens "
            f"{tokens}. The top two logits there are {m.top_two_gap:.3g} apart."
        )
    lines += [f"Prompt {index}: the logits turned non-finite." for index in result.errors]
    lines += [*_kernel_lines(result.kernels), result.environment]
    extra: dict[str, Any] = {"passed": result.passed, "random_weights": args.random_weights}
    extra["kernels"] = [
        x._asdict() | {"error": x.error if math.isfinite(x.error) else None} for x in result.kernels
    ]
    return Report(dataclasses.asdict(result) | extra, "\n".join(lines), not result.passed)


def _kernel_lines(findings: list[Finding]) -> list[str]:
    if not findings:
        return []
    rows = [
        (
            x.kernel,
            f"{x.error:.1e}",
            "yes" if x.is_batch_invariant else "NO",
            "" if x.passed else f"FAILED: it {x.fault}",
        )
        for x in findings
    ]
    return [
        "",
        format_table([("kernel", "relative error", "batch-invariant", ""), *rows], "<><<"),
        "",
    ]


def _caveat(args: Namespace) -> str:
    return ", on random weights" if args.random_weights else ""


_BENCH_ROWS = (
    ("backend", "backend", ""),
    ("compile time, s", "compile_seconds", ".1f"),
    ("time to first token, ms", "first_token_ms", ".1f"),
    ("round, ms", "round_ms", ".2f"),
    ("tokens a second", "tokens_per_second", ".1f"),
    ("accepted length", "accepted_length", ".2f"),
    ("share of the bandwidth limit", "share_of_limit", ".0%"),
)
"""The rows of the table that `bench` prints: a label, the result's key and a format spec."""


def bench(args: Namespace) -> Report:
    """Time speculative against plain decoding on this machine."""
    prompts = _given_prompts(args)
    if prompts and args.context is not None:
        raise ValueError("--context makes its own prompts. Leave out either it or the prompts.")
    batch = len(prompts) or 1 if args.batch is None else args.batch
    whole_number("--batch", batch, 1, MAX_BATCH)
    if batch < len(prompts):
        raise ValueError(f"--batch={batch} cannot hold the {len(prompts)} prompts. Leave it out.")
    request = _prepare(args, prompts)
    ids = request.prompts
    if args.context is not None:
        length = whole_number("--context", args.context, 1, MAX_CONTEXT)
        ids = _random_prompts(request.target, 1, length)
    request = request.replace(prompts=list(itertools.islice(itertools.cycle(ids), batch)))
    result = benchmark.bench(request, chosen_tree(args), args.repeats)
    runs = {name: result[name] for name in ("plain", "speculative") if result[name]}
    rows = [
        (label, *(format(r[key], form) for r in runs.values())) for label, key, form in _BENCH_ROWS
    ]
    lines = [
        f"{result['device']}, copying {format_bytes(result['copy_bytes_per_second'])}/s; "
        f"batch {batch}, {result['prompt_tokens']:.0f} + {args.max_new_tokens} tokens{_caveat(args)}",
        format_table([("", *runs), *rows], "<" + ">" * len(runs)),
    ]
    if (speedup := result["speedup"]) is not None:
        lines.append(
            f"{jaxspec.Tree(**result['tree'])} runs at {speedup:.2f} times the speed of plain "
            f"decoding{', so it is slower here' if speedup < 1 else ''}. It breaks even at an "
            f"accepted length of {result['break_even_accepted_length']:.2f}."
        )
    return Report(result | {"random_weights": args.random_weights}, "\n\n".join(lines))


def train(args: Namespace) -> Report:
    """Train a draft on text that the target generates."""
    fields = dataclasses.fields(jaxspec.Recipe)
    recipe = jaxspec.Recipe(**{field.name: vars(args)[field.name] for field in fields})
    names = ("minutes", "steps", "conversations", "seed", "overwrite", "save_seconds", "backend")
    options: dict[str, Any] = {name: vars(args)[name] for name in names} | {
        "prompts": _file_prompts(args) or None,
        "sampling": chosen_sampling(args),
        "chat_template": not args.no_chat_template,
        "template_variables": template_variables(args),
    }
    if args.draft.isalnum() and args.draft not in KINDS and not Path(args.draft).exists():
        raise ValueError(
            f"--draft {args.draft} cannot be trained. Pass one of {KINDS}, or a hub id or folder."
        )
    target = jaxspec.load_target(args.target, args.dtype)
    start = args.draft if args.draft in KINDS else jaxspec.load_draft(args.draft, target)
    draft = jaxspec.train_draft(target, args.folder, draft=start, recipe=recipe, **options)
    record = json.loads(Path(args.folder, TRAINING_RECORD).expanduser().read_bytes())
    first, last = record["history"][0], record["history"][-1]
    text = (
        f"The {draft.spec.name} draft in {args.folder} took {last['step']:,} steps on "
        f"{record['answer_tokens']:,} tokens, in {record['seconds'] / 60:.1f} minutes. Its accepted "
        f"length on held-out prompts went from {first['accepted_length']:.2f} to "
        f"{last['accepted_length']:.2f}.\nUse it with: --draft {args.folder}"
    )
    return Report(record, text)
