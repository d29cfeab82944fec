"""The command's argument parser and its `--help` texts."""

import argparse
import dataclasses
import importlib.metadata
from collections.abc import Callable

from jaxspec.cli import commands, engine_commands
from jaxspec.loading import bundled
from jaxspec.runtime.backends import BACKENDS
from jaxspec.text.prompt_files import FORMATS
from jaxspec.training.recipe import Recipe

_FILTER_FLAGS = (
    ("top-k", int, "sample from the k most probable tokens (a tree's width is --topk)"),
    ("top-p", float, "sample from the most probable tokens whose probabilities sum to this"),
    ("min-p", float, "drop tokens whose probability is below this fraction of the top token's"),
)


def _add_models(command: argparse.ArgumentParser, draft: str | None, choices: str) -> None:
    """Add the flags that select the models. `draft` is the default of `--draft`."""
    add = command.add_argument_group("models").add_argument
    add("--target", default=bundled.TARGET, help="a hub id or folder (default: %(default)s)")
    usual = "bundled for the default target, and ngram for any other"
    add("--draft", default=draft, help=f"{choices} (default: {draft or usual})")
    add("--dtype", choices=("bfloat16", "float32"), help="default: the checkpoint's")
    add("--backend", choices=BACKENDS, default="auto", help="default: %(default)s")


def _add_loading(add: Callable[..., object]) -> None:
    add("--confidence-threshold", type=float, help="cut DSpark's chain below this confidence")
    add("--random-weights", action="store_true", help="use random weights; load only the configs")


def _add_tree(command: argparse.ArgumentParser) -> None:
    note = "Without any of these flags, jaxspec chooses a tree that suits the device."
    add = command.add_argument_group("tree", note).add_argument
    add("--depth", type=int, help="maximum draft tokens that a round can accept")
    add("--topk", type=int, help="maximum children per node; 1 gives a chain")
    add("--nodes", type=int, help="tokens verified per round, including the tree's root")


def _add_template_variables(add: Callable[..., object]) -> None:
    add("--template-variables", metavar="JSON", help="such as '{\"enable_thinking\": false}'")


def _add_prompt_files(
    command: argparse.ArgumentParser, default: list[str] | None, note: str
) -> None:
    add = command.add_argument_group("prompts", note).add_argument
    add(
        "--prompts",
        metavar="FILE",
        action="append",
        default=default,
        help="text, JSON, JSON Lines, CSV or TSV",
    )
    # argparse took this as short for --prompts, before the next two flags shared its prefix.
    add("--prompt", dest="prompts", action="append", default=default, help=argparse.SUPPRESS)
    add("--prompt-field", metavar="NAME", help="the key or column that holds each prompt")
    add("--prompt-format", choices=FORMATS, help="default: what the file's suffix says")
    add("--no-chat-template", action="store_true", help="use the prompts as raw text")
    _add_template_variables(add)


def _add_sampling(command: argparse.ArgumentParser) -> None:
    note = "Decoding is greedy by default. With a filter or --rule, the default temperature is 1."
    add = command.add_argument_group("sampling", note).add_argument
    for name, kind, meaning in (
        ("temperature", float, "0 is greedy"),
        *_FILTER_FLAGS,
        ("repetition-penalty", float, "penalise tokens in the prompt or the output by this factor"),
        ("presence-penalty", float, "subtract this from the logit of each token in the output"),
        ("frequency-penalty", float, "subtract this from a logit each time its token is output"),
        ("min-new-tokens", int, "generate at least this many tokens before stopping"),
    ):
        add(f"--{name}", type=kind, help=meaning)
    add("--rule", choices=("shared", "rejection"), help="the acceptance rule (default: shared)")
    add("--seed", type=int, help="one seed for all prompts (default: each gets its own)")
    # argparse took this as short for --temperature, before --template-variables shared its prefix.
    add("--temp", dest="temperature", type=float, help=argparse.SUPPRESS)


def _add_decoding(command: argparse.ArgumentParser, max_new_tokens: int) -> Callable[..., object]:
    """Add the flags that all decoding commands share, and return `command.add_argument`."""
    add = command.add_argument
    add("prompt", nargs="*", help="a prompt, sent as a user turn if there is a chat template")
    _add_prompt_files(command, [], "Prompts from files follow those on the command line.")
    add("--max-new-tokens", type=int, default=max_new_tokens, help="default: %(default)s")
    add("--system", metavar="TEXT", help="a system message to put before each prompt")
    _add_loading(add)
    _add_sampling(command)
    return command.add_argument


def _add_training(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("folder", help="where the draft and checkpoints go; repeat the command to resume")
    _add_prompt_files(command, None, "Without a file, the target invents the prompts.")
    add("--minutes", type=float, help="time budget for the run (default: 10, without --steps)")
    add("--steps", type=int, help="optimiser steps (default: up to ten epochs)")
    add("--conversations", type=int, help="conversations to generate for training")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--overwrite", action="store_true", help="discard an earlier run in the folder")
    add("--save-seconds", type=float, default=120, help="checkpoint interval (default: 120)")
    add = command.add_argument_group("sampling for data generation").add_argument
    add("--temperature", type=float, default=0.7, help="default: %(default)s")
    for name, kind, meaning in _FILTER_FLAGS:
        add(f"--{name}", type=kind, help=meaning)
    note = "The architecture defaults to the published one for the kind of draft."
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


def _add_chat(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--system", metavar="TEXT", help="the system message")
    add("--max-new-tokens", type=int, help="for each answer (default: the rest of the context)")
    add("--max-context", type=int, help="default: the models' limit")
    _add_template_variables(add)
    _add_loading(add)
    _add_sampling(command)


def _add_server(command: argparse.ArgumentParser) -> None:
    _add_loading(command.add_argument)
    add = command.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes any free port (default: %(default)s)")
    add("--api-key", help=f"the key that clients must send (default: ${engine_commands.API_KEY})")
    add("--served-model-name", metavar="NAME", help="default: the value of --target")
    add(
        "--max-queue", type=int, default=1024, help="sequences that may wait (default: %(default)s)"
    )
    add("--max-body-bytes", type=int, default=2**23, help="default: %(default)s")
    add = command.add_argument_group("engine").add_argument
    add("--batch", type=int, help="sequences that run at once (default: 32, or 4 on a CPU)")
    add("--max-context", type=int, help="default: the models' limit")
    add(
        "--cache-tokens",
        type=int,
        help="the KV cache's size (default: what the device has room for)",
    )


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print("jaxspec", importlib.metadata.version("jaxspec-decoding"))
        parser.exit()


def parser() -> argparse.ArgumentParser:
    """Build the parser. A subcommand takes its name and help text from its function."""
    description = "Speculative decoding with exactly the output of plain decoding."
    root = argparse.ArgumentParser(prog="jaxspec", description=description)
    root.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    subcommands = root.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[..., commands.Report]) -> argparse.ArgumentParser:
        sub = subcommands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        sub.set_defaults(command=run, json=False)
        if run.__module__ == commands.__name__:
            sub.add_argument("--json", action="store_true", help="print the result as JSON")
        if run is commands.train:
            _add_models(sub, "dspark", "dspark, dflash, eagle3, or a hub id or folder to fine-tune")
        else:
            _add_models(sub, None, "a hub id or folder, bundled, ngram, mtp or none")
            sub.add_argument("--quantise-draft", action="store_true", help="load the draft in FP8")
            sub.add_argument(
                "--lossless", action="store_true", help="keep the target in 12 bits a weight"
            )
            _add_tree(sub)
        return sub

    add = _add_decoding(command(commands.generate), 256)
    add("--stop", metavar="TEXT", action="append", default=[], help="end the output at this text")
    add("--batch", type=int, default=32, help="maximum prompts decoded at once (default: 32)")
    add("--trace", action="store_true", help="with --json, list every round")
    add("--ignore-stop", action="store_true", help="keep decoding past stop tokens")

    _add_chat(command(engine_commands.chat))
    _add_server(command(engine_commands.serve))

    add = command(commands.plan).add_argument
    add("--batch", type=int, default=1, help="default: %(default)s")
    add("--max-context", type=int, help="default: 2048, or the models' limit if that is lower")
    add("--memory-gb", type=float, help="refuse a plan that needs more memory than this")

    add = _add_decoding(command(commands.check), 128)
    add("--batch", type=int, default=4, help="batch size of the speculative run (default: 4)")
    add("--ignore-stop", action="store_true", help="keep decoding past stop tokens")

    add = _add_decoding(command(commands.bench), 128)
    add("--batch", type=int, help="default: the number of prompts, or 1")
    add("--context", type=int, help="use random prompts of this many tokens")
    add("--repeats", type=int, default=3, help="timed runs (default: %(default)s)")

    _add_training(command(commands.train))
    return root
