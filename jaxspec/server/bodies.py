"""The bodies of the two kinds of request, and the arguments for the engine that follow from them."""

import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from jaxspec.protocols import Target
from jaxspec.sampling.parameters import Sampling
from jaxspec.server.errors import ApiError
from jaxspec.text.json_text import parse_json
from jaxspec.text.stop_strings import split_stops

MAX_CHOICES = 128
MAX_STOPS, MAX_STOP_LENGTH = 16, 256
_RESERVED = ("chat_template", "tools", "add_generation_prompt", "continue_final_message")
"""The template variables that a client may not set. The first would let it run a template of its own."""


class _Strict(BaseModel):
    """An object in which an unknown field is an error, and null means the default."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return (
            {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given
        )


class StreamOptions(_Strict):
    include_usage: bool = False


class JsonSchema(_Strict):
    """The schema is always enforced, whatever `strict` says. The model does not read any of this."""

    schema_: dict[str, Any] = Field({}, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool = False


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class StructuredOutputs(_Strict):
    regex: str | None = None
    choice: list[str] | None = None
    json_: dict[str, Any] | str | None = Field(None, alias="json")


class Body(_Strict):
    """The fields that both routes take, with OpenAI's defaults. The engine checks their ranges."""

    model: str | None = None
    user: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = None
    stop: str | list[str] = []
    max_tokens: int | None = Field(None, ge=0)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()
    temperature: float = 1
    top_p: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[str, float] = {}
    # The rest are not OpenAI's, and have vLLM's names.
    top_k: int = 0
    min_p: float = 0
    repetition_penalty: float = 1
    min_tokens: int = 0
    ignore_eos: bool = False
    structured_outputs: StructuredOutputs | None = None

    @property
    def prompts(self) -> list[Any]:
        raise NotImplementedError

    @property
    def constraint(self) -> dict[str, Any]:
        """The arguments of the request's `Constraint`, which are empty if it has none."""
        kind, described = self.response_format.type, self.response_format.json_schema
        if (kind == "json_schema") != (described is not None):
            problem = (
                'response_format must have json_schema if, and only if, its type is "json_schema".'
            )
            raise ApiError(400, problem, "response_format")
        if (outputs := self.structured_outputs) is not None:
            given = {
                "regex": outputs.regex,
                "choices": outputs.choice,
                "json_schema": outputs.json_,
            }
            if kind != "text" or sum(x is not None for x in given.values()) != 1:
                advice = "Pass one of regex, choice and json in structured_outputs, and no response_format."
                raise ApiError(
                    400, f"A request takes one constraint. {advice}", "structured_outputs"
                )
            return given
        if described is not None:
            return {"json_schema": described.schema_}
        return {"json_schema": {"type": "object"}} if kind == "json_object" else {}

    def options(self, target: Target) -> dict[str, Any]:
        """Return the keyword arguments of `Engine.submit`, other than `constraint`."""
        if self.constraint and (self.min_tokens or self.ignore_eos):
            raise ApiError(
                400,
                "A constraint decides when the output ends. Leave out min_tokens and ignore_eos.",
            )
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
            limits = f"Pass at most {MAX_STOPS} strings, of at most {MAX_STOP_LENGTH} characters."
            raise ApiError(400, f"stop is too large. {limits}", "stop")
        if not all(token.isdecimal() for token in self.logit_bias):
            raise ApiError(400, "logit_bias has a key that is no token id. Use ids.", "logit_bias")
        sampling = Sampling(
            temperature=self.temperature,
            # In these APIs, -1 keeps every token, and a `top_p` of 0 keeps only the likeliest.
            top_k=1 if self.top_p == 0 else 0 if self.top_k == -1 else self.top_k,
            top_p=self.top_p or 1,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            min_new_tokens=self.min_tokens,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()} or None,
        )
        assert target.tokenizer is not None
        stop_ids, stop_strings = split_stops(target.tokenizer, stops)
        return {
            "sampling": sampling,
            "seed": self.seed,
            "n": self.n if self.n > 1 else None,
            "max_new_tokens": self.max_tokens,
            "stop_ids": stop_ids if self.ignore_eos else [*stop_ids, *target.stop_ids],
            "stop_strings": stop_strings,
        }


class CompletionBody(Body):
    prompt: str | list[str] | list[int] | list[list[int]] = Field(min_length=1)
    max_tokens: int | None = Field(16, ge=0)
    logprobs: int | None = None
    echo: bool = False
    best_of: Literal[1] = 1

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    def options(self, target: Target) -> dict[str, Any]:
        return super().options(target) | {"top_logprobs": self.logprobs}


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    store: Literal[False] = False
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def prompts(self) -> list[Any]:
        return [list(map(_for_template, self.messages))]

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        if self.tool_choice not in ("auto", "none"):
            raise _unconstrained("tool_choice", '"auto" or "none"')
        if self.tools and not self.parallel_tool_calls:
            raise _unconstrained("parallel_tool_calls", "true")
        if not all(isinstance(tool.get("function"), dict) for tool in self.tools):
            raise ApiError(400, "tools may hold only functions. Remove the others.", "tools")
        if any(tool["function"].get("strict") for tool in self.tools):
            raise _unconstrained("tools", '"strict": false in each function')
        if self.tools and self.tool_choice == "auto" and self.constraint:
            problem = 'A constrained reply cannot call tools. Pass "tool_choice": "none", or no constraint.'
            raise ApiError(400, problem, "tools")
        return self.tools if self.tool_choice == "auto" else []

    @property
    def template_variables(self) -> dict[str, Any]:
        for name in self.chat_template_kwargs.keys() & _RESERVED:
            raise ApiError(
                400, f"chat_template_kwargs may not set {name}. Remove it.", "chat_template_kwargs"
            )
        return self.chat_template_kwargs | {"tools": self.offered_tools or None}

    def options(self, target: Target) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs. Set that to true.", "top_logprobs")
        budgets = {x for x in (self.max_tokens, self.max_completion_tokens) if x is not None}
        if len(budgets) > 1:
            raise ApiError(
                400, "max_tokens and max_completion_tokens differ. Pass one.", "max_tokens"
            )
        top = (self.top_logprobs or 0) if self.logprobs else None
        return super().options(target) | {
            "max_new_tokens": min(budgets, default=None),
            "top_logprobs": top,
        }


def _unconstrained(param: str, allowed: str) -> ApiError:
    return ApiError(
        400,
        f"This value of {param} needs constrained tool calls, which are not supported. Pass {allowed}.",
        param,
    )


def _with_parsed_arguments(call: Any) -> dict[str, Any]:
    arguments = parse_json(call["function"]["arguments"] or "{}")
    return call | {"function": call["function"] | {"arguments": arguments}}


def _for_template(message: dict[str, Any]) -> dict[str, Any]:
    """Convert one of OpenAI's messages to what chat templates read, which may skip an unknown role."""
    role = "system" if message.get("role") == "developer" else message.get("role")
    if role not in ("system", "user", "assistant", "tool"):
        problem = f"A message has the role {json.dumps(role):.40}."
        raise ApiError(
            400, f"{problem} Use system, developer, user, assistant or tool.", "messages"
        )
    if not message.get("tool_calls"):
        return {key: x for key, x in message.items() if key != "tool_calls"} | {"role": role}
    try:
        calls = list(map(_with_parsed_arguments, message["tool_calls"]))
    except (TypeError, KeyError, ValueError):
        advice = "Give each a function whose arguments are a string of JSON."
        raise ApiError(400, f"A message has malformed tool_calls. {advice}", "messages") from None
    return message | {"role": role, "tool_calls": calls}
