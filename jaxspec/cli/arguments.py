"""The command's arguments."""

import argparse
import dataclasses
from collections.abc import Callable

from jaxspec.cli import commands
from jaxspec.loading import bundled
from jaxspec.runtime.backends import BACKENDS
from jaxspec.training.recipe import Recipe

_FILTERS = (
    ("top-k", int, "keep this many of the likeliest tokens (a tree's width is --topk)"),
    ("top-p", float, "keep the likeliest tokens that hold this share of the probability"),
    ("min-p", float, "keep the tokens at least this many times as likely as the likeliest"),
)


def _add_models(command: argparse.ArgumentParser, draft: str | None, choices: str) -> None:
    add = command.add_argument_group("models").add_argument
    add("--target", default=bundled.TARGET, help="a hub id or folder (default: %(default)s)")
    usual = "bundled for the default target, and ngram for any other"
    add("--draft", default=draft, help=f"{choices} (default: {draft or usual})")
    add("--dtype", choices=("bfloat16", "float32"), help="default: the checkpoint's")
    add("--backend", choices=BACKENDS, default="auto", help="default: %(default)s")


def _add_tree(command: argparse.ArgumentParser) -> None:
    note = "With none of these, a tree is chosen that suits the device."
    add = command.add_argument_group("tree", note).add_argument
    add("--depth", type=int, help="the most draft tokens that a round can accept")
    add("--topk", type=int, help="the most children of a node; 1 is a chain")
    add("--nodes", type=int, help="the rows that a round verifies, the anchor included")


def _add_run(command: argparse.ArgumentParser, max_new_tokens: int) -> Callable[..., object]:
    """Add the flags of a command that decodes. Returns its `add_argument`, for the rest."""
    add = command.add_argument
    add("prompt", nargs="*", help="sent as a user turn, where the model has a chat template")
    add("--prompts", metavar="FILE", action="append", default=[], help=".txt, .json or .jsonl")
    add("--no-chat-template", action="store_true", help="continue the text as it stands")
    add("--max-new-tokens", type=int, default=max_new_tokens, help="default: %(default)s")
    add("--confidence-threshold", type=float, help="cut a DSpark's chains below this")
    add("--random-weights", action="store_true", help="make the weights from the configs alone")
    note = "Decoding is greedy unless a temperature above 0, or a filter without one, is given."
    add = command.add_argument_group("sampling", note).add_argument
    for name, kind, meaning in (
        ("temperature", float, "0 is greedy"),
        *_FILTERS,
        ("repetition-penalty", float, "scale the logits of tokens in the prompt or the output"),
        ("presence-penalty", float, "subtract this for a token that is in the output"),
        ("frequency-penalty", float, "subtract this for each time that it is"),
        ("min-new-tokens", int, "do not stop among this many tokens"),
    ):
        add(f"--{name}", type=kind, help=meaning)
    add("--rule", choices=("shared", "rejection"), help="how drafts are accepted (default: shared)")
    add("--seed", type=int, default=0, help="default: %(default)s")
    return command.add_argument


def _add_training(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("folder", help="for the draft and its training state; the same command resumes a run")
    add("--prompts", metavar="FILE", action="append", help="default: the target invents them")
    add("--no-chat-template", action="store_true", help="continue the text as it stands")
    add("--template-variables", metavar="JSON", help="such as '{\"enable_thinking\": false}'")
    add("--minutes", type=float, help="the time for the whole run (default: 10, without --steps)")
    add("--steps", type=int, help="the optimiser's steps (default: up to ten epochs)")
    add("--conversations", type=int, help="how many the target writes to train on")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--overwrite", action="store_true", help="discard an earlier run in the folder")
    add("--save-seconds", type=float, default=120, help="between checkpoints (default: 120)")
    add = command.add_argument_group("the answers").add_argument
    add("--temperature", type=float, default=0.7, help="default: %(default)s")
    for name, kind, meaning in _FILTERS:
        add(f"--{name}", type=kind, help=meaning)
    note = "A shape that is left out is the published one for the kind of draft."
    add = command.add_argument_group("recipe", note).add_argument
    for field in dataclasses.fields(Recipe):
        default = "" if field.default is None else f" (default: {field.default})"
        add(
            f"--{field.name.replace('_', '-')}",
            type=int if field.default is None else type(field.default),
            nargs="+" if field.name == "taps" else None,
            default=field.default,
            help=field.metadata["help"] + default,
        )


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="jaxspec",
        description="Speculative decoding with exactly the output of plain decoding.",
    )
    subcommands = root.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[..., commands.Report]) -> argparse.ArgumentParser:
        sub = subcommands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        sub.set_defaults(command=run)
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        if run is commands.train:
            _add_models(sub, "dspark", "dspark, dflash, eagle3, or a hub id or folder to fine-tune")
        else:
            _add_models(sub, None, "a hub id or folder, bundled, ngram, mtp or none")
            _add_tree(sub)
        return sub

    add = _add_run(command(commands.generate), 256)
    add("--stop", metavar="TEXT", action="append", default=[], help="end the output at this text")
    add("--batch", type=int, default=32, help="the most prompts that run at once (default: 32)")
    add("--trace", action="store_true", help="with --json, list every round")
    add("--ignore-stop", action="store_true", help="go on past stop tokens")

    add = command(commands.plan).add_argument
    add("--batch", type=int, default=1, help="default: %(default)s")
    add("--max-context", type=int, help="default: 2048, or the models' limit if that is lower")
    add("--memory-gb", type=float, help="refuse a plan that needs more than this")

    add = _add_run(command(commands.check), 128)
    add("--batch", type=int, default=4, help="the batch size of the drafted runs (default: 4)")
    add("--ignore-stop", action="store_true", help="go on past stop tokens")

    add = _add_run(command(commands.bench), 128)
    add("--batch", type=int, help="default: the number of prompts, or 1")
    add("--context", type=int, help="use random prompts of this many tokens")
    add("--repeats", type=int, default=3, help="timed runs (default: %(default)s)")

    _add_training(command(commands.train))
    return root
