"""The `jaxspec` command: a thin layer over the library."""

import io
import json
import os
import sys
import warnings
from collections.abc import Sequence

import jax

from jaxspec.cli.arguments import parser
from jaxspec.runtime.files import cache_folder

CACHE_BYTES = 2 * 10**9


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status.

    The status is 0 for success, 1 if a check or a completion failed, and 2 for bad input or too
    little device memory. As in a shell, an interrupt gives 130 and a closed pipe 141.
    """
    arguments = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # escape text that the locale cannot encode
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _log("warning", message)
            _enable_compilation_cache()
            report = arguments.command(arguments)
        if arguments.json or report.text is not None:
            print(json.dumps(report.data) if arguments.json else report.text, flush=True)
    except BrokenPipeError:  # as under `| head`; without this, Python's last flush would fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError) as error:
        _log("error", error)
        return 2
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        _log("error", "The device ran out of memory. Free it, or lower the batch or the context.")
        return 2
    except KeyboardInterrupt:
        return 130
    return int(report.failed)


def _enable_compilation_cache() -> None:
    """Turn on JAX's persistent compilation cache, unless the user set its folder or disabled it."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is None and settings["jax_enable_compilation_cache"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        if settings["jax_compilation_cache_max_size"] == -1:
            jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)


def _log(kind: str, message: object) -> None:
    print(f"jaxspec: {kind}: {message}", file=sys.stderr)
