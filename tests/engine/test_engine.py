"""`Engine` as its users call it: from threads and asyncio, with bad requests and with new weights."""

import asyncio
import gc
import math
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxspec
from jaxspec import CheckpointError, Engine, EngineError, PlanError, Sampling, Tree
from jaxspec.engine.background import BackgroundCompiler
from jaxspec.engine.runner import Runner
from jaxspec.engine.scheduler import Scheduler
from jaxspec.engine.speculation import Speculation
from jaxspec.layers.params import named_tensors, with_tensors
from tests.engine.test_streaming import assert_join
from tests.support import (
    add_tokenizer,
    any_draft,
    bits,
    exhaustive,
    golden_copy,
    plain,
    prompt,
    slow,
    tiny_target,
)
from tests.test_examples import ROOT

WHOLE = {"stop_ids": (), "max_new_tokens": 20}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = golden_copy(tmp_path_factory.mktemp("words"), "target", max_position_embeddings=256)
    weights = load_file(folder / "model.safetensors")
    later = {name: None for name in weights if ".layers." in name and ".layers.0." not in name}
    changes = {"num_hidden_layers": 1, "max_position_embeddings": 256}
    return add_tokenizer(golden_copy(folder.parent, "target", later, **changes))


@pytest.fixture(scope="module")
def target(folder):
    return jaxspec.load_target(folder)


def new_engine(target, **options):
    return Engine(
        target, draft=jaxspec.load_draft("ngram", target), tree=Tree(2), batch=3, **options
    )


@pytest.fixture
def engine(target):
    with new_engine(target) as engine:
        engine.wait_until_compiled()
        yield engine


@pytest.fixture
def gate(monkeypatch):
    """While it is cleared, the engine takes commands but sends the device nothing."""
    gate, real = threading.Event(), Scheduler.step

    def step(scheduler):
        if threading.current_thread().name != "jaxspec" or gate.wait(0.005):
            return real(scheduler)
        updates, scheduler._updates = scheduler._updates, []
        return updates

    monkeypatch.setattr(Scheduler, "step", step)
    return gate


def test_requests_from_many_threads_equal_their_solo_runs_and_compile_nothing(
    target, engine, compilations
):
    """K1."""

    def options(i):
        sampling = Sampling(temperature=i / 4, top_k=i, logit_bias=dict.fromkeys(range(i), -np.inf))
        return {
            "sampling": sampling if i % 3 else None,
            "max_new_tokens": 5 + i,
            "stop_ids": range(90, 90 + i % 4),
        }

    def run(i):
        return engine.submit(prompt(1 + 13 * i), top_logprobs=i, n=1 + i % 3, **options(i)).result()

    compilations.clear()
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(run, range(12)))
    engine.score([[1, 2]], [[3]], top_logprobs=2)
    assert not compilations
    assert len({c.seed for samples in results for c in samples}) == 24
    for i, samples in enumerate(results):
        for c in samples:
            solo = jaxspec.generate(
                target, [prompt(1 + 13 * i)], seed=c.seed, top_logprobs=20, **options(i)
            )[0]
            assert (bits(c), c.sampling_logprobs) == (bits(solo), solo.sampling_logprobs)
            assert c.top_logprobs == [dict(list(top.items())[:i]) for top in solo.top_logprobs]


def test_a_chat_reuses_its_history(target, engine):
    first = engine.generate([prompt(130)], **WHOLE)[0]
    history = prompt(130) + first.tokens + prompt(50)
    second = engine.generate([history], **WHOLE)[0]
    assert [(c.prompt_tokens, c.cached_tokens) for c in (first, second)] == [(130, 0), (200, 128)]
    assert bits(second) == bits(plain(target, history, 20))


def test_pieces_come_to_loops_and_to_asyncio(engine):
    options = WHOLE | {"sampling": Sampling(), "seed": 1, "stop_strings": "w33", "top_logprobs": 2}
    whole = engine.generate(["w7 w8", "w9"], **options)
    assert_join(list(engine.stream(["w7 w8", "w9"], **options)), whole)

    async def read(text):
        request = engine.submit(text, **options)
        return [piece async for piece in request], await request

    async def both():
        return await asyncio.gather(read("w7 w8"), read("w9"))

    for (pieces, result), completion in zip(asyncio.run(both()), whole, strict=True):
        assert_join(pieces, [completion])
        assert [top for piece in pieces for top in piece.top_logprobs] == result.top_logprobs


def test_a_cancelled_request_keeps_what_it_had_written(target, engine, gate, monkeypatch):
    """K2."""
    waiting = engine.submit([5], **WHOLE)
    with pytest.raises(TimeoutError):
        waiting.result(0.01)
    waiting.cancel()
    assert bits(waiting.result()) == ([], [], "cancelled")
    assert [piece.tokens for piece in waiting] == [[]]

    running, real = engine.submit([5], stop_ids=()), Scheduler._deliver
    monkeypatch.setattr(Scheduler, "_deliver", lambda *call: (real(*call), running.cancel()))
    gate.set()
    pieces, reference = list(running), plain(target, [5], 200)
    assert_join(pieces, [cut := running.result()])
    assert 0 < len(cut.tokens) < 200
    assert bits(cut) == (
        reference.tokens[: len(cut.tokens)],
        reference.logprobs[: len(cut.tokens)],
        "cancelled",
    )
    assert engine.generate([[5]], stop_ids=(), max_new_tokens=200)[0].logprobs == reference.logprobs


def test_a_dropped_stream_is_cancelled(engine, gate):
    gate.set()
    pieces = engine.stream([[5]] * 30, stop_ids=())
    next(pieces)
    gate.clear()
    (mailbox,) = set(engine._worker._mailboxes.values())
    pieces.close()
    mailbox.wait(30)
    assert list(mailbox)[-1].completion.finish_reason == "cancelled"


def test_a_bad_request_or_a_full_queue_harms_no_other(target, gate):
    with new_engine(target, max_queue=1) as engine:
        good = [engine.submit([5], **WHOLE) for _ in range(3)]
        for options, message in [
            ({"prompt": []}, "is empty"),
            ({"prompt": [96]}, "id 96"),
            ({"prompt": ["w5", "w6"]}, "not one prompt.*engine.generate"),
            ({"prompt": np.array([[5, 6]])}, "without the outer list"),
            ({"n": 5}, "batch=3 and max_queue=1.*n=4 or less"),
            ({"prompt": [5] * 256}, "beyond the engine's context of 256"),
            ({"max_new_tokens": 256}, "max_new_tokens=255 or less"),
            ({"sampling": Sampling(top_k=97)}, "top_k=97"),
            ({"seed": -1}, "seed=-1"),
            ({"stop_strings": [""]}, "not empty"),
            ({"n": 2}, "queue is full.*max_queue=1"),
        ]:
            with pytest.raises(PlanError, match=message):
                engine.submit(**{"prompt": [5]} | options)
        engine.submit([5]).cancel()  # which makes room at once
        good.append(engine.submit([5], **WHOLE))
        gate.set()
        assert [bits(request.result()) for request in good] == [bits(plain(target, [5], 20))] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"cache_tokens": 255},
            "cannot hold a sequence of max_context=256.*cache_tokens=256 or more",
        ),
        ({"cache_tokens": 2**31}, "does not fit.*fewer cache_tokens"),
        ({"max_context": 257}, "target's limit of 256"),
        ({"max_queue": -1}, "max_queue=-1"),
    ],
)
def test_an_unsafe_engine_is_refused(target, options, message):
    with pytest.raises(PlanError, match=message):
        new_engine(target, **options)


def test_a_failure_reaches_every_waiting_request(target, engine, gate, monkeypatch):
    requests = [engine.submit([5], **WHOLE) for _ in range(5)]
    monkeypatch.setattr(Runner, "stretch", lambda *_: 1 / 0)
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(engine.update_weights, target), pool.submit(list, requests[0])]
        waits += [pool.submit(request.result) for request in requests]
        gate.set()
        for error in (wait.exception(30) for wait in waits):
            assert (type(error), type(error.__cause__)) == (EngineError, ZeroDivisionError)
    with pytest.raises(EngineError, match="has failed: ZeroDivisionError"):
        engine.submit([5])


def test_closing_cancels_and_frees_everything(target, gate):
    gc.collect()
    before, engine = len(jax.live_arrays()), new_engine(target)
    request = engine.submit([5])
    engine.close()
    assert request.result(0).finish_reason == "cancelled"
    assert len(jax.live_arrays()) <= before
    with pytest.raises(EngineError, match="is closed"):
        engine.submit([5])


def test_an_engine_that_nobody_refers_to_ends(target, gate):
    engine = new_engine(target)
    request, thread = engine.submit([5]), engine._worker._thread
    del engine
    gc.collect()
    assert not request.done()  # a request keeps its engine alive
    del request
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()


@pytest.mark.slow
def test_a_program_that_leaves_an_engine_running_exits(folder):
    program = (
        f"import jaxspec; engine = jaxspec.Engine(jaxspec.load_target({str(folder)!r}), batch=2)\n"
    )
    program += "requests = [engine.submit([5], stop_ids=()) for _ in range(5000)]"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, timeout=300, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")


def test_new_weights_apply_from_the_next_request_on(target, folder, engine, gate, compilations):
    """K3."""
    changed = {name: np.asarray(x)[::-1] for name, x in named_tensors(target) if "k_proj" in name}
    other, ids = with_tensors(target, changed), prompt(130)
    old, new = (bits(plain(model, ids, 20)) for model in (target, other))
    assert old != new
    compilations.clear()
    with ThreadPoolExecutor() as pool:
        before = [engine.submit(ids, **WHOLE) for _ in range(4)]
        update = pool.submit(engine.update_weights, changed)
        while not engine._worker._futures:
            assert not update.done()
        after = engine.submit(ids, **WHOLE)
        gate.set()
    assert [bits(request.result()) for request in (*before, after)] == [old] * 4 + [new]
    assert after.result().cached_tokens == 0
    for source, wanted in ((folder, old), (other, new)):
        engine.update_weights(source)
        assert bits(engine.generate([ids], **WHOLE)[0]) == wanted
    assert not compilations


def test_an_interrupted_update_is_withdrawn(target, engine, gate, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = engine.submit([5], **WHOLE)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Future, "result", interrupt)
        engine.update_weights({"model.norm.weight": -np.ones(32)})
    after = engine.submit([5], **WHOLE)
    gate.set()
    assert bits(after.result(math.inf)) == bits(before.result())
    engine.update_weights({"lm_head.weight": target.head})  # on top of the weights that stayed
    assert bits(engine.submit([5], **WHOLE).result()) == bits(before.result())


def test_a_request_keeps_the_arguments_that_it_was_given(target, engine, gate):
    temperature = np.array(1.0)
    request = engine.submit([5], sampling=Sampling(temperature=temperature), seed=1, **WHOLE)
    temperature *= 0
    gate.set()
    assert bits(request.result()) == bits(plain(target, [5], 20, sampling=Sampling(), seed=1))


def test_rows_of_stop_ids_are_for_each_prompt_and_a_single_row_for_all(engine):
    tokens = engine.submit([5], **WHOLE).result().tokens
    stops = [[tokens[0]], [next(token for token in tokens if token != tokens[0])]]
    for rows in (stops, np.array(stops), list(np.array(stops))):
        out = engine.generate([[5], [5]], stop_ids=rows, max_new_tokens=20)
        assert [c.tokens[-1:] for c in out] == stops
        out = engine.generate([[5], [5]], stop_ids=rows[1:], max_new_tokens=20)
        assert [c.tokens[-1:] for c in out] == stops[1:] * 2


def test_weights_that_do_not_fit_change_nothing(target, engine, monkeypatch, tmp_path):
    good, name = (
        {"model.norm.weight": np.zeros(32, np.float32)},
        "model.layers.0.mlp.up_proj.weight",
    )
    shape = dict(named_tensors(target))[name].shape
    before = engine.generate([prompt(70)], **WHOLE)
    diverged = jaxspec.save(with_tensors(target, {name: np.full(shape, np.nan)}), tmp_path / "a")
    for source, message in [
        (good | {name: np.zeros(shape[::-1])}, "up_proj.weight has the shape"),
        (good | {name: np.full(shape, np.nan)}, "up_proj.weight is not finite"),
        (good | {name: np.zeros(shape, int)}, "not floating point"),
        (good | {"model.norm.bias": np.zeros(32)}, "model.norm.bias is not part of this model"),
        (diverged, "up_proj.weight is not finite"),
        ({}, "there are none"),
        (tiny_target(), "bfloat16.*not float32"),
        (
            jaxspec.load_target(target.meta.config | {"rms_norm_eps": 0.1}, weights="random"),
            "config",
        ),
        (jaxspec.load_target(target.meta.config, weights="abstract"), "abstract"),
        (jax.device_put(target, jax.devices()[1]), "Move it there"),
        (3, "source=3 is not usable"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            engine.update_weights(source)
    monkeypatch.setattr("jaxspec.runtime.devices.bytes_in_use", lambda: 1e18)
    with pytest.raises(CheckpointError, match="fewer cache_tokens"):
        engine.update_weights(good)
    after = engine.generate([prompt(70)], **WHOLE)
    assert (after, after[0].cached_tokens) == (before, 64)


def compile_for_tracing(engine):
    engine.submit([1], max_new_tokens=0, trace=True).result()
    engine.wait_until_compiled()


@pytest.mark.parametrize("kind", [exhaustive("eagle3"), slow("model")])
def test_the_tree_may_change_at_any_round_and_a_paused_draft_keeps_up(monkeypatch, kind):
    target, ids = tiny_target(), prompt(60)
    draft, rng = any_draft(kind, target), np.random.default_rng(0)
    monkeypatch.setattr(
        Speculation, "_best", lambda _, variants: variants[rng.integers(len(variants))]
    )
    monkeypatch.setattr("jaxspec.engine.scheduler._steps", lambda *_: 1)
    with Engine(target, draft=draft, batch=1) as engine:
        compile_for_tracing(engine)
        out = engine.submit(ids, max_new_tokens=60, stop_ids=(), trace=True).result()
    assert bits(out) == bits(plain(target, ids, 60))
    assert {len(round.tokens) for round in out.rounds} == {1, 4}

    fixed = plain(target, ids, 60, draft=draft, trace=True)

    def by_position(rounds):
        starts = np.cumsum([0] + [round.accepted + 1 for round in rounds])
        return {
            start: r.tokens for start, r in zip(starts, rounds, strict=False) if len(r.tokens) > 1
        }

    ours, theirs = by_position(out.rounds), by_position(fixed.rounds)
    assert len(common := ours.keys() & theirs.keys()) > 8
    assert all(ours[start] == theirs[start] for start in common)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_request_under_the_rejection_rule_keeps_the_default_tree(monkeypatch):
    monkeypatch.setattr(BackgroundCompiler, "add", lambda *_: None)
    target, ids, rejection = tiny_target(), prompt(9), Sampling(rule="rejection")
    draft, options = any_draft("model", target), WHOLE | {"seed": 4}
    with Engine(target, draft=draft, batch=2) as engine:
        out = engine.generate([ids, ids], sampling=[rejection, Sampling()], **options)
    assert out[0] == jaxspec.generate(target, [ids], draft=draft, sampling=rejection, **options)[0]
    assert bits(out[1]) == bits(plain(target, ids, 20, sampling=Sampling(), seed=4)) != bits(out[0])
    assert out[0].accepted_length > 1


@pytest.mark.slow
def test_a_greedy_request_gets_the_same_tree_with_the_sampler_and_without(monkeypatch):
    target, ids, ran, real = tiny_target(), prompt(9), [], Runner.stretch
    drafting = {"draft": any_draft("dflash", target), "tree": Tree(3, 2, 6)}
    monkeypatch.setattr(Runner, "stretch", lambda *call: ran.append(call[1].greedy) or real(*call))
    with Engine(target, batch=1, **drafting) as engine:
        compile_for_tracing(engine)
        without = engine.submit(ids, trace=True, **WHOLE).result()
        assert set(ran) == {True}
        ran.clear()
        with_sampler = engine.submit(ids, trace=True, top_logprobs=1, **WHOLE).result()
        assert set(ran) == {False}
    assert bits(without) == bits(with_sampler) == bits(plain(target, ids, 20))
    assert without.rounds == with_sampler.rounds
