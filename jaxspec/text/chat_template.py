"""Chat templates, compiled as transformers compiles them, in Jinja's sandbox."""

import datetime
import functools
import json
import re
from typing import Any, NoReturn


def _reject(message: str) -> NoReturn:
    raise ValueError(message)


@functools.lru_cache(maxsize=8)
def compile_template(template: str) -> Any:
    """Compile a chat template, with the filters and functions that templates expect.

    A `generation` block only marks the assistant's text for training, so it is rewritten as a
    `with` block, which renders its contents unchanged.
    """
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _reject
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    template = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", template)
    return environment.from_string(template)
