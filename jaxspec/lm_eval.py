"""jaxspec as a model of lm-evaluation-harness. Importing this module registers it as `jaxspec`.

`python -m jaxspec.lm_eval` is the harness's own command, with that model known to it.
"""

import warnings
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from jaxspec.engine.engine import Engine
from jaxspec.errors import PlanError
from jaxspec.loading.draft import load_draft
from jaxspec.loading.target import load_target
from jaxspec.sampling.parameters import FILTERS, Sampling
from jaxspec.text.stop_strings import split_stops

_SAMPLING = ("temperature", *FILTERS, "repetition_penalty", "presence_penalty", "frequency_penalty")


@register_model("jaxspec")
class JaxspecLM(TemplateLM):
    """Runs log-likelihood, perplexity and generation tasks on one `Engine`.

    Args:
        pretrained: A hub id or a folder, or a loaded target.
        draft: What `load_draft` takes, a loaded draft, or None. It changes no result.
        dtype: As for `load_target`.
        batch_size: The engine's `batch`. With `"auto"`, that keeps its default.
        max_length: The engine's `max_context`.
        seed: The seed of the first sampled request. Each later one gets the next.
        device: Ignored. The harness always passes a PyTorch device, and JAX chooses its own.
        trust_remote_code: Ignored. The harness passes it on, and jaxspec runs no checkpoint's code.
    """

    def __init__(
        self,
        pretrained: Any,
        draft: Any = None,
        dtype: str | None = None,
        batch_size: int | str = "auto",
        max_length: int | None = None,
        seed: int = 0,
        device: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        super().__init__()
        target = pretrained if hasattr(pretrained, "spec") else load_target(pretrained, dtype)
        if target.tokenizer is None or target.tokenizer.end_id is None:
            raise PlanError(
                "The harness needs a tokenizer with an eos_token. Pass a target that has one."
            )
        draft = draft if draft is None or hasattr(draft, "propose") else load_draft(draft, target)
        batch = None if str(batch_size).startswith("auto") else int(batch_size)
        self.engine = Engine(target, draft=draft, batch=batch, max_context=max_length)
        self.max_length, self._seed = self.engine.plan.max_context, seed
        self._tokenizer, self._stop_ids = target.tokenizer, target.stop_ids
        self._name = str(getattr(getattr(target, "meta", None), "name", type(target).__name__))

    @property
    def eot_token_id(self) -> int | None:
        return self._tokenizer.end_id

    @property
    def prefix_token_id(self) -> int | None:
        start = self._tokenizer.special.get("bos_token")
        return self._tokenizer.encode(start, False)[0] if start else self.eot_token_id

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:  # a chat template may already have written the first token
            start = self._tokenizer.special.get("bos_token")
            add_special_tokens = not (start and string.startswith(start))
        return self._tokenizer.encode(string, add_special_tokens)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise PlanError(
                "A named chat template is not supported. Pass apply_chat_template=True."
            )
        return self._tokenizer.template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[Any], add_generation_prompt: bool = True
    ) -> str:
        return self._tokenizer.render_chat(
            chat_history, continue_final_message=not add_generation_prompt
        )

    def _fitted(self, context: list[int], more: int) -> list[int]:
        """Cut a context from the left to leave room for `more` tokens, as the harness's models do."""
        if 0 < (room := self.max_length - more) < len(context):
            warnings.warn(f"A context is cut to fit max_length={self.max_length}.", stacklevel=2)
            return context[-room:]
        return context

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        contexts = [self._fitted(context, len(tokens)) for _, context, tokens in requests]
        scores = self.engine.score(contexts, [tokens for _, _, tokens in requests])
        return [(sum(score.logprobs), score.greedy) for score in scores]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        owners, windows = [], []
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            # The engine's context also counts the last predicted token, which the harness's does not.
            for window in get_rolling_token_windows(
                ids, self.prefix_token_id, self.max_length - 1, 1
            ):
                owners.append(index)
                windows.append((None, *make_disjoint_window(window)))
        totals = [0.0] * len(requests)
        for index, (total, _) in zip(owners, self._loglikelihood_tokens(windows), strict=True):
            totals[index] += total
        return totals

    def _generation(self, context: str, given: dict[str, Any]) -> dict[str, Any]:
        """Return one request's arguments of `Engine.generate`."""
        options = dict(normalize_gen_kwargs(given))
        budget, stops = options.pop("max_gen_toks"), options.pop("until")
        if not options.pop("do_sample"):
            options["temperature"] = 0
        for name in options.keys() - _SAMPLING:
            raise PlanError(
                f"The generation option {name} is not supported. Remove it from the task."
            )
        stop_ids, stop_strings = split_stops(self._tokenizer, stops)
        return {
            "prompts": self._fitted(self.tok_encode(context), budget),
            "sampling": Sampling(**options),
            "max_new_tokens": budget,
            "stop_ids": [*self._stop_ids, *stop_ids],
            "stop_strings": stop_strings,
        }

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        if not (rows := [self._generation(*request.args) for request in requests]):
            return []
        columns: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0]}
        seeds, self._seed = range(self._seed, self._seed + len(rows)), self._seed + len(rows)
        return [
            c.text for c in self.engine.generate(**columns, seed=seeds, progress=not disable_tqdm)
        ]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
