"""`check_target` on planted faults. A weight selects the fault, so they share their programs."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxspec
from jaxspec import PlanError, nn
from tests.support import exhaustive, mesh, tiny_hybrid, tiny_target
from tests.targets.custom_models import CONTEXT, Gpt2, gpt2_tensors, llama_pair, tiny_gpt2

FAULTS = {
    "nan": "A prompt gives NaN or infinity, first in layer 0",
    "looks ahead": "not causal: .* later tokens, first in layer 0",
    "looks back": "depends on the other sequences of its batch, first in layer 0",
    "row as position": "disagrees with decoding by more than rounding, first in the embedding",
    "read differs": "disagrees with decoding by more than rounding, first in the final norm",
    "no embedding tap": "Tap 0 depends on earlier tokens",
    "tap twice": "Taps 0 and 1 are equal",
    "sorted taps": r"With taps=\(1, 0\), the features are not those",
    "shifted positions": "The end of max_context=128 gives NaN or infinity, first in the embedding",
    "rounds alone": "bits differ alone and in a batch, first in layer 0 .* nn.elementwise",
    "rounds in a tree": "bits differ in a tree and in plain decoding, first in layer 0",
    "commits a chain": "After a tree's path is committed",
}


class FaultyModel(Gpt2):
    def choose(self, fault, wrong, right):
        return jnp.where(self.fault == list(FAULTS).index(fault), wrong, right)

    def __call__(self, tokens, run):
        choose, rows = self.choose, len(tokens)
        positions = choose("row as position", jnp.arange(rows), run.positions)
        positions = choose("shifted positions", positions + 2, positions)
        first = self.embed(tokens, run) + self.position_embed(positions, run)
        x = self.blocks[0](first, run)
        x = choose("nan", jnp.nan, x)
        x = choose("looks ahead", x + jnp.roll(x, -1, axis=0), x)
        x = choose("looks back", x + jnp.pad(x, ((1, 0), (0, 0)))[:-1], x)
        x = choose("rounds alone", jnp.nextafter(x, 9) if rows == 1 else x, x)
        x = choose("rounds in a tree", jnp.nextafter(x, 9) if rows == 15 else x, x)
        states = [choose("no embedding tap", x, first), choose("tap twice", first, x)]
        return self.norm(x, run), states


class FaultyTarget(jaxspec.CustomTarget):
    def read(self, *arguments, **options):
        out = super().read(*arguments, **options)
        return out._replace(hidden=self.model.choose("read differs", 2 * out.hidden, out.hidden))

    def verify(self, kernels, cache, nodes, taps):
        out, records = super().verify(kernels, cache, nodes, taps)
        swapped = jnp.roll(out.features, self.spec.hidden_size * (taps[0] > taps[-1]), axis=-1)
        features = self.model.choose("sorted taps", swapped, out.features)
        return out._replace(features=features), records

    def commit(self, kernels, cache, records, committed, path, count):
        path = self.model.choose("commits a chain", jnp.arange(path.shape[1])[None], path)
        return super().commit(kernels, cache, records, committed, path, count)


def planted(index):
    model = FaultyModel(gpt2_tensors(), 1, 2)
    model.fault = jnp.int32(index)
    return FaultyTarget(model, max_context=CONTEXT)


def test_each_planted_fault_is_named_and_the_model_passes_without_one():
    jaxspec.check_target(planted(-1))
    for index, message in enumerate(FAULTS.values()):
        with pytest.raises(PlanError, match=message):
            jaxspec.check_target(planted(index))


@pytest.mark.parametrize(
    "target",
    [
        exhaustive(lambda: tiny_gpt2(dtype="bfloat16"), id="gpt2"),
        exhaustive(lambda: tiny_gpt2(max_context=16), id="short"),
        exhaustive(lambda: llama_pair("float32")[1], id="llama-float32"),
        exhaustive(lambda: llama_pair("bfloat16")[1], id="llama-bfloat16"),
        exhaustive(tiny_target, id="built-in"),
        exhaustive(tiny_hybrid, id="hybrid"),
    ],
)
def test_a_sound_target_passes(target):
    assert jaxspec.check_target(target()) is None


def test_a_sum_of_xlas_is_found_by_its_line():
    class Model(Gpt2):
        def __call__(self, tokens, run):
            x, states = super().__call__(tokens, run)
            x = x + self.embed.weight[...].sum() + nn.ordered_sum(x)[:, None]  # these two are fine
            x = x - x.mean(-1, keepdims=True)
            return self.extra(x), states

    model = Model(gpt2_tensors(), 1, 2)
    model.extra = nnx.Linear(24, 24, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    line = Model.__call__.__code__.co_firstlineno + 3
    places = rf"It has a sum at \S*test_target.py:{line}:[^;]*; a matmul at \S*test_target.py:{line + 1}:"
    with pytest.raises(PlanError, match=places):
        jaxspec.check_target(jaxspec.CustomTarget(model, max_context=CONTEXT))


class Narrow(jaxspec.CustomTarget):
    def logits(self, kernels, hidden):
        return super().logits(kernels, hidden)[..., :-1]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (
            lambda: jax.tree.map(lambda x: x.astype("bfloat16"), tiny_gpt2()),
            r"embedding is bfloat16\[64, 24\], but the target's spec asks for float32",
        ),
        (
            lambda: Narrow(tiny_gpt2().model, max_context=64),
            r"logits is float32\[\d+, 63\], but the target's spec asks for float32\[\d+, 64\]",
        ),
        (lambda: tiny_target(weights="abstract"), "give it real weights"),
        (lambda: tiny_target(weights="abstract", mesh=mesh(1, 2)), "does not run on a mesh"),
        (lambda: tiny_gpt2(max_context=8), "at least 16 positions"),
        (lambda: tiny_gpt2().model, "is not a target"),
    ],
)
def test_a_target_that_does_not_fit_its_spec_is_refused(target, message):
    with pytest.raises(PlanError, match=message):
        jaxspec.check_target(target())
