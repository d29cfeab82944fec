"""Seed prompts: the first words of a user turn, which the target completes.

They steer the target towards varied tasks. The templates are in `seed_prompts.toml`.
"""

import functools
import re
import tomllib
from pathlib import Path
from typing import Any

import numpy as np


@functools.cache
def _tables() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


def draw_seed_prompt(random: np.random.Generator) -> str:
    """Draw a group by its share, then one of its templates, and fill in the blanks at random."""
    groups, fillers = list(_tables()["groups"].values()), _tables()["fillers"]

    def one_of(options: list[str]) -> str:
        return options[random.integers(len(options))]

    def fill(blank: re.Match[str]) -> str:
        if blank[1] in fillers:
            return one_of(fillers[blank[1]])
        least, most = map(int, blank[1].split("-"))
        return str(random.integers(least, most + 1))

    group = groups[random.choice(len(groups), p=[group["share"] for group in groups])]
    return re.sub(r"<([\w-]+)>", fill, one_of(group["prompts"]))
