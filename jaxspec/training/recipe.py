"""`Recipe`: a draft's architecture and its training hyperparameters."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jaxspec.errors import PlanError, is_integer, whole_number
from jaxspec.plan import MAX_BATCH, MAX_CONTEXT, MAX_DEPTH

SHAPE_FIELDS = ("layers", "block_size", "markov_rank", "intermediate_size", "vocab_size", "taps")
"""The fields that set a new draft's architecture. A fine-tuned draft keeps its own."""
OPTIMISERS = ("adam", "muon")


def _integer_field(default: int | None, least: int, most: int | None, meaning: str) -> Any:
    """A dataclass field with its allowed range and its `--help` text."""
    return dataclasses.field(default=default, metadata={"range": (least, most), "help": meaning})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The architecture and the hyperparameters for `train_draft`.

    An architecture field that is left out takes the published value for the kind of draft.

    Attributes:
        layers: The number of layers in a block draft. Default: 5, or the target's if it has fewer.
        block_size: The number of positions in a block. Default: 7 for DSpark and 16 for DFlash.
        markov_rank: The rank of DSpark's Markov head. Default: 256, or the hidden size if less.
        intermediate_size: The width of the MLP. Default: the target's, or three times the hidden
            size for a `CustomTarget`.
        vocab_size: Restricts the draft to this many tokens, the most frequent in the training
            answers. The draft then stores those rows of the target's LM head.
        taps: The target's hidden states that the draft reads: 0 is the embedding, and `t` is the
            state after `t` layers. Default: five spread evenly, or EAGLE-3's usual three.
        batch: The number of conversations in one optimiser step.
        length: The maximum number of tokens in a conversation, prompt and answer together.
        anchors: The number of blocks that a block draft trains on in each conversation of a step.
        unroll: The number of steps for which EAGLE-3 is unrolled on its own hidden states.
        optimiser: `"adam"`, as published, or `"muon"`, which learns more in a short run.
        learning_rate: The peak rate, after a warm-up of 4% and before a cosine decay to zero.
        held_out: The number of conversations that are kept out of training to measure the accepted
            length.
    """

    layers: int | None = _integer_field(None, 1, None, "layers in a block draft")
    block_size: int | None = _integer_field(None, 1, MAX_DEPTH, "positions in a draft's block")
    markov_rank: int | None = _integer_field(None, 1, None, "rank of DSpark's Markov head")
    intermediate_size: int | None = _integer_field(None, 1, None, "width of the MLP")
    vocab_size: int | None = _integer_field(None, 2, None, "draft only this many frequent tokens")
    taps: Sequence[int] | None = dataclasses.field(
        default=None, metadata={"help": "the target's hidden states to read; 0 is the embedding"}
    )
    batch: int = _integer_field(32, 1, MAX_BATCH, "conversations per optimiser step")
    length: int = _integer_field(512, 4, MAX_CONTEXT, "maximum tokens per conversation")
    anchors: int = _integer_field(128, 1, None, "a block draft's training blocks per conversation")
    unroll: int = _integer_field(7, 1, MAX_DEPTH, "steps for which EAGLE-3 is unrolled")
    optimiser: str = dataclasses.field(default="adam", metadata={"help": " or ".join(OPTIMISERS)})
    learning_rate: float = dataclasses.field(default=6e-4, metadata={"help": "peak learning rate"})
    held_out: int = _integer_field(32, 1, None, "conversations held out to measure accepted length")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            given = getattr(self, field.name)
            if "range" in field.metadata and not (given is None and field.name in SHAPE_FIELDS):
                number = whole_number(field.name, given, *field.metadata["range"])
                object.__setattr__(self, field.name, number)
        object.__setattr__(self, "learning_rate", positive("learning_rate", self.learning_rate))
        if self.optimiser not in OPTIMISERS:
            raise PlanError(f"optimiser={self.optimiser!r} is unknown. Pass one of {OPTIMISERS}.")
        if self.taps is not None:
            if not isinstance(self.taps, Sequence) or not all(map(is_integer, self.taps)):
                raise PlanError(f"taps={self.taps!r} is not usable. Pass a list of whole numbers.")
            object.__setattr__(self, "taps", tuple(map(int, self.taps)))

    def refuse(self, names: Sequence[str], reason: str) -> None:
        """Raise `PlanError`, giving `reason`, if any of these fields differs from its default."""
        for name in names:
            if (given := getattr(self, name)) != getattr(Recipe, name):
                raise PlanError(f"{name}={given!r} does not apply: {reason}. Leave it out.")


def positive(name: str, value: Any) -> float:
    """Return `value` as a float, or raise `PlanError` unless it is a finite number above 0."""
    if not (is_integer(value) or isinstance(value, float)) or not 0 < value < math.inf:
        raise PlanError(f"{name}={value!r} is out of bounds. Pass a number above 0.")
    return float(value)
