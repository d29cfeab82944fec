"""The subcommands that keep an `Engine` running. A subcommand's docstring is its `--help` text."""

import contextlib
import os
import socket
import sys
from argparse import Namespace
from typing import Any

import jaxspec
from jaxspec.cli.commands import (
    Report,
    chosen_sampling,
    chosen_tree,
    load_models,
    template_variables,
)
from jaxspec.cli.printing import print_pieces
from jaxspec.errors import whole_number
from jaxspec.protocols import Target

API_KEY = "JAXSPEC_API_KEY"


def _engine(args: Namespace, **options: Any) -> tuple[Target, jaxspec.Engine]:
    tree = chosen_tree(args)
    if load_models(args, "abstract")[0].tokenizer is None:
        raise ValueError(f"{args.target} has no tokenizer.json, so it cannot read text. Add one.")
    target, draft = load_models(args, "random" if args.random_weights else "checkpoint")
    options |= {"tree": tree, "backend": args.backend, "max_context": args.max_context}
    return target, jaxspec.Engine(target, draft=draft, **options)


def chat(args: Namespace) -> Report:
    """Chat with the model, a line for each turn. The KV cache keeps what it has already read."""
    options: dict[str, Any] = {"seed": args.seed, "max_new_tokens": args.max_new_tokens}
    options |= {"sampling": chosen_sampling(args), "template_variables": template_variables(args)}
    messages = [] if args.system is None else [{"role": "system", "content": args.system}]
    _, engine = _engine(args, batch=1)
    with engine, contextlib.suppress(EOFError):
        while True:
            if not (line := input("> " if sys.stdin.isatty() else "").strip()):
                continue
            messages.append({"role": "user", "content": line})
            request = engine.submit(messages, **options)
            if print_pieces(request, 1, args.draft != "none"):
                return Report(None, None, failed=True)
            messages.append({"role": "assistant", "content": request.result().text})
    return Report(None, None)


def serve(args: Namespace) -> Report:
    """Serve the model over HTTP, with OpenAI's API."""
    try:
        from jaxspec.server import app
    except ModuleNotFoundError as error:
        raise ValueError(
            f"The server needs {error.name}. Install jaxspec with its serve extra: pip install '.[serve]'"
        ) from None
    key = os.environ.get(API_KEY) if args.api_key is None else args.api_key
    if key == "":
        raise ValueError(
            f"The API key is empty. Give one, or leave out --api-key and unset {API_KEY}."
        )
    body_bytes = whole_number("--max-body-bytes", args.max_body_bytes, 1)
    address = args.host, whole_number("--port", args.port, 0, 65535)
    family = socket.AF_INET6 if ":" in args.host else socket.AF_INET
    # The port is taken first, so that a port in use is reported before the model loads.
    with socket.create_server(address, family=family) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # send each event at once
        sizes = {
            "batch": args.batch,
            "cache_tokens": args.cache_tokens,
            "max_queue": args.max_queue,
        }
        target, engine = _engine(args, **sizes)
        with engine:
            limits = app.Limits(engine.plan.batch + args.max_queue, body_bytes, key)
            app.serve(
                app.Served(args.served_model_name or args.target, target, engine), limits, listener
            )
    return Report(None, None)
