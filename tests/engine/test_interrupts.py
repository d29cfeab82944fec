"""Ctrl-C can act only between calls to the device, so each call must be short."""

import pytest

from jaxspec import generate
from jaxspec.engine import scheduler
from jaxspec.engine.pace import Pace
from tests.engine.test_scheduler import PROMPTS, whole
from tests.support import any_draft, plain, prompt, slow, tiny_hybrid, tiny_target


def slow_down(monkeypatch):
    """As on a device so slow that a call gets only one chunk or one round."""
    monkeypatch.setattr(Pace, "limit", property(lambda _: 1, lambda *_: None), raising=False)


def test_the_pace_fits_a_call_into_half_a_second():
    paced, limits = Pace(None), []
    for steps, seconds in ((1, 0.01), (50, 0.25), (1, 0.1), (100, 2.0), (25, 100.0)):
        paced.record(steps, seconds)
        limits.append(paced.limit)
    assert limits == [50, 100, 100, 25, 1]


@pytest.mark.parametrize(
    ("model", "kind", "batch"), [(tiny_target, "ngram", 3), slow(tiny_hybrid, "model", 4)]
)
def test_the_pace_changes_no_token_and_no_proposal(monkeypatch, model, kind, batch):
    options = {"draft": any_draft(kind, model()), "max_new_tokens": 24, "trace": True}
    options |= {"stop_ids": range(0, 64, 11), "batch": batch}
    usual = generate(model(), PROMPTS[:4], **options)
    slow_down(monkeypatch)
    assert list(map(whole, generate(model(), PROMPTS[:4], **options))) == list(map(whole, usual))


@pytest.mark.parametrize(("calls", "length", "rounds"), [(1, 0, 0), (5, 132, 2)])
def test_an_interrupt_leaves_no_work_behind(monkeypatch, calls, length, rounds):
    """The prompt has three chunks, so the first case is in its prefill."""
    target, ids, states, real = tiny_target(), prompt(130), [], scheduler.Scheduler._timed
    reference = plain(target, ids, 100)
    slow_down(monkeypatch)

    def timed(*arguments):
        states.append((result := real(*arguments))[0])
        if len(states) == calls:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(scheduler.Scheduler, "_timed", timed)
    with pytest.raises(KeyboardInterrupt):
        plain(target, ids, 100)
    assert (states[-1].lengths[0], states[-1].rounds[0]) == (length, rounds)
    assert plain(target, ids, 100) == reference
