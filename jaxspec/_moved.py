"""The module paths of earlier releases, kept working for the programs and the pickles that name them.

The table holds the modules of the public names, the classes inside pickled results, and whatever a
release's docs and examples import. Only what docs/api.md lists is public: the rest is merely forwarded.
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
    """Put each name into its released module, which is made here if it no longer has a file."""
    for old, (new, *names) in MOVED.items():
        source, path = importlib.import_module(f"jaxspec.{new}"), f"jaxspec.{old}"
        module = sys.modules.setdefault(path, module_from_spec(ModuleSpec(path, None)))
        vars(module).update({name: getattr(source, name) for name in names})
        parent, _, child = path.rpartition(".")
        setattr(sys.modules[parent], child, module)
