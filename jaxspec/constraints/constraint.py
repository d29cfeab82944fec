"""`Constraint`: the form that an output must have."""

import dataclasses
import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from jaxspec.constraints import patterns
from jaxspec.constraints.byte_automaton import ByteAutomaton, byte_automaton
from jaxspec.constraints.json_schema import schema_regex
from jaxspec.constraints.token_automaton import TokenAutomaton, token_automaton
from jaxspec.errors import PlanError
from jaxspec.protocols import Target
from jaxspec.sampling.parameters import Sampling
from jaxspec.text.json_text import parse_json
from jaxspec.text.messages import plain
from jaxspec.text.reasoning import END_THINK, THINK


@dataclasses.dataclass(frozen=True, init=False)
class Constraint:
    """Allows only the outputs of one form. Pass exactly one of the first three arguments.

    It needs the `serve` extra. A draft changes no bit of a constrained output either.

    Args:
        json_schema: A JSON schema, as a dict or as text, or a Pydantic model.
        regex: A regular expression that the whole output must match.
        choices: The strings of which the output must be one.
        reasoning: Whether a `<think>` block of free text may come first.

    Raises:
        PlanError: The schema or the expression is invalid, unsupported or too large.

    Example:
        >>> generate(target, "Is the sky blue?", constraint=Constraint(choices=["Yes", "No"])).text
    """

    reasoning: bool
    _regex: str
    _is_schema: bool

    def __init__(
        self,
        *,
        json_schema: Any = None,
        regex: str | None = None,
        choices: Sequence[str] | None = None,
        reasoning: bool = False,
    ) -> None:
        if sum(x is not None for x in (json_schema, regex, choices)) != 1:
            raise PlanError("A Constraint needs exactly one of json_schema, regex and choices.")
        if json_schema is not None:
            regex = schema_regex(_as_schema(json_schema))
        elif choices is not None:
            regex = patterns.either(map(patterns.literal, _as_choices(choices)))
        elif not isinstance(regex, str):
            raise PlanError(f"regex={regex!r:.60} is not a string. Pass the expression's text.")
        # After a reasoning block, the answer need not be at the start of a line.
        regex = regex.removeprefix("^").removeprefix(r"\A")
        vars(self).update(
            reasoning=bool(reasoning), _regex=regex, _is_schema=json_schema is not None
        )
        automaton_of(self)

    def __repr__(self) -> str:
        form = "a JSON schema" if self._is_schema else reprlib.repr(self._regex)
        return f"<Constraint to {form}{', after any reasoning' * self.reasoning}>"


def automaton_of(constraint: Constraint) -> ByteAutomaton:
    thought = rf"(?:{THINK}{patterns.text_until(END_THINK)}\n{{0,2}})?"
    return byte_automaton(constraint._regex, thought * constraint.reasoning, constraint._is_schema)


def checked_automaton(
    constraint: Any, target: Target, sampling: Sampling | None, stop_ids: frozenset[int]
) -> TokenAutomaton:
    """Check a constraint against a sequence's other settings, and build its automaton for the target."""
    if not isinstance(constraint, Constraint):
        raise PlanError(
            f"constraint={constraint!r:.60} is not a Constraint. Pass, for example, Constraint(regex=...)."
        )
    if target.tokenizer is None:
        raise PlanError(
            "A constraint needs the target's tokenizer. Load a checkpoint that has one."
        )
    if sampling is not None and sampling.min_new_tokens:
        raise PlanError("A constraint decides when the output may end. Leave out min_new_tokens.")
    bias = (sampling and sampling.logit_bias) or {}
    banned = frozenset(token for token, value in bias.items() if value == -math.inf)
    if not stop_ids - banned:
        raise PlanError(
            "A constrained output ends with a stop token, but there is none. Pass stop_ids with at least "
            "one token that logit_bias does not ban."
        )
    vocabulary = target.tokenizer, target.spec.vocab_size
    return token_automaton(automaton_of(constraint), *vocabulary, stop_ids, banned)


def start_state(constraint: Constraint, automaton: TokenAutomaton, tag: str | None) -> int:
    """Return the automaton's state after a prompt that ends with the reasoning `tag`, if with any."""
    written = {THINK: THINK, END_THINK: f"{THINK}{END_THINK}\n\n", None: ""}[tag]
    state = automaton.source.after(written.encode() * constraint.reasoning)
    if not automaton.transitions[state].any():
        raise PlanError(
            "The model's tokens cannot spell any text that the constraint allows. Loosen the "
            "constraint, or ban fewer tokens with stop_ids and logit_bias."
        )
    return state


def _as_schema(given: Any) -> Any:
    if isinstance(given, type) and hasattr(given, "model_json_schema"):
        return given.model_json_schema()
    if isinstance(given, str):
        try:
            return parse_json(given)
        except ValueError as error:
            raise PlanError(
                f"json_schema is not valid JSON: {error}. Mend it, or pass a dict."
            ) from None
    if not isinstance(given, Mapping | bool):
        raise PlanError(
            f"json_schema={given!r:.60} is not a schema. Pass a dict, its JSON text, or the class of a "
            "Pydantic model."
        )
    return given


def _as_choices(given: Any) -> list[str]:
    choices = plain(given)
    is_list = isinstance(choices, list | tuple | set | frozenset)
    if not is_list or not choices or not all(isinstance(x, str) for x in choices):
        raise PlanError(
            f"choices={reprlib.repr(given)} is not usable. Pass a list of one or more strings."
        )
    return sorted(set(choices))
