"""Keeps the module paths of earlier releases working, for programs and pickles that use them.

The table covers the modules of the public names, the classes inside pickled results, and whatever a
release's docs and examples import. Only the names in docs/api.md are public, and the rest are
merely forwarded.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

MOVED = {  # released module: (present module, *names)
    "benchmark": ("bench.benchmark", "copy_bandwidth", "round_bytes"),
    "compiled": ("runtime.program", "Program"),
    "completion": ("engine.completion", "Completion", "Round", "Timings"),
    "devices": ("runtime.devices", "memory_bytes", "on_cpu"),
    "display": ("display.tables", "format_bytes", "format_table"),
    "generation": ("engine.generation", "generate"),
    "layers.weights": ("layers.params", "named_tensors"),
    "loading.tensors": ("loading.formats.tensors", "DTYPES"),
    "plan": ("engine.request", "context_bucket"),
    "prompt_files": ("text.prompt_files", "read_prompts"),
    "prompts": ("text.prompts", "encode_prompts"),
    "sampling": ("sampling.parameters", "Sampling"),
    "saving": ("loading.saving", "save"),
    "streaming": ("engine.streaming", "Piece", "stream"),
    "text": ("text.detokenizer", "Span"),
    "trials": ("bench.sweep", "sweep"),
    "tuning": ("bench.tune", "tune"),
    "verification": ("bench.timing", "mean_accepted_length"),
    "xla_options": ("runtime.xla_options", "compiler_options"),
}


def forward_released_names() -> None:
    """Make each name importable from its released path, creating the module if it has no file."""
    for old, (new, *names) in MOVED.items():
        source, path = importlib.import_module(f"jaxspec.{new}"), f"jaxspec.{old}"
        module = sys.modules.setdefault(path, module_from_spec(ModuleSpec(path, None)))
        vars(module).update({name: getattr(source, name) for name in names})
        parent, _, child = path.rpartition(".")
        setattr(sys.modules[parent], child, module)
