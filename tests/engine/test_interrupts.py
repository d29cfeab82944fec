"""Ctrl-C can act only between calls to the device, so each call must be short."""

import pytest

from jaxspec import generate
from jaxspec.engine import scheduler
from jaxspec.runtime.program import Program
from tests.engine.test_scheduler import PROMPTS, whole
from tests.support import any_draft, exhaustive, plain, prompt, tiny_hybrid, tiny_target


def slow_down(monkeypatch):
    """As on a device so slow that a call gets only one chunk or one round."""
    monkeypatch.setattr(scheduler, "_steps", lambda *_: 1)


def test_a_call_to_the_device_is_sized_by_the_latest_times():
    sizes = [scheduler._steps(0.25, each, 32) for each in (None, 0.001, 0.05, 10.0)]
    assert sizes == [1, 32, 5, 1]


@pytest.mark.parametrize(
    ("model", "kind", "batch"), [(tiny_target, "ngram", 3), exhaustive(tiny_hybrid, "model", 4)]
)
def test_the_pace_changes_no_token_and_no_proposal(monkeypatch, model, kind, batch):
    options = {"draft": any_draft(kind, model()), "max_new_tokens": 24, "trace": True}
    options |= {"stop_ids": range(0, 64, 11), "batch": batch}
    usual = generate(model(), PROMPTS[:4], **options)
    slow_down(monkeypatch)
    assert list(map(whole, generate(model(), PROMPTS[:4], **options))) == list(map(whole, usual))


@pytest.mark.parametrize("waits", [1, 6])
def test_an_interrupt_leaves_little_work_behind(monkeypatch, waits):
    """The prompt has three chunks, so the first case is in its prefill."""
    target, ids, sent, in_flight = tiny_target(), prompt(130), [], []
    reference, real_call, real_collect = (
        plain(target, ids, 100),
        Program.__call__,
        scheduler.Scheduler._collect,
    )
    slow_down(monkeypatch)

    def collect(self):
        in_flight.append(len(self._flights))
        if len(in_flight) == waits:
            raise KeyboardInterrupt
        real_collect(self)

    monkeypatch.setattr(scheduler.Scheduler, "_collect", collect)
    monkeypatch.setattr(Program, "__call__", lambda *call: sent.append(1) or real_call(*call))
    with pytest.raises(KeyboardInterrupt):
        plain(target, ids, 100)
    assert max(in_flight) == 2
    assert len(sent) <= 2 * waits + 2
    assert plain(target, ids, 100) == reference
