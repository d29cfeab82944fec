"""The `jaxspec` command: a thin layer over the library."""

import io
import json
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import jax

from jaxspec.cli.arguments import parser

CACHE_BYTES = 2 * 10**9


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 1 if a check or a completion failed, or 2 for bad input."""
    arguments = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a narrow locale must not lose the model's text
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            _keep_compiled_programs()
            report = arguments.command(arguments)
        if arguments.json or report.text is not None:
            print(json.dumps(report.data) if arguments.json else report.text, flush=True)
    except BrokenPipeError:  # as under `| head`; without this, Python's last flush would fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError) as error:
        _say("error", error)
        return 2
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        _say("error", "The device ran out of memory. Free it, or lower the batch or the context.")
        return 2
    except KeyboardInterrupt:
        return 130
    return int(report.failed)


def _keep_compiled_programs() -> None:
    """Turn JAX's persistent cache on, unless the user has placed it or turned it off."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is None and settings["jax_enable_compilation_cache"]:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        jax.config.update("jax_compilation_cache_dir", str(Path(home, "jaxspec", "compiled")))
        if settings["jax_compilation_cache_max_size"] == -1:
            jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)


def _say(kind: str, message: object) -> None:
    print(f"jaxspec: {kind}: {message}", file=sys.stderr)
