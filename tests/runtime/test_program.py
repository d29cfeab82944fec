import jax
import numpy as np
import pytest

from jaxspec.runtime.program import Program


def test_a_program_made_from_shapes_runs_on_arrays(compilations):
    shape = jax.ShapeDtypeStruct((2,), np.float32)
    program = Program(lambda models, x: models["w"] * x, {"w": shape}, shape)
    assert program.outputs.shape == (2,)
    program.wait()
    compilations.clear()
    np.testing.assert_array_equal(program([np.float32([2, 3])], np.float32([5, 7])), [10, 21])
    assert not compilations


def test_a_failed_compilation_is_not_remembered(monkeypatch):
    real, failures = jax.stages.Lowered.compile, [MemoryError(), MemoryError()]

    def compile(lowered):
        if failures:
            raise failures.pop()
        return real(lowered)

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile)
    program = Program(lambda _, x: x + 1, (), np.int32(0))
    with pytest.raises(MemoryError):
        program.wait()
    assert program([], np.int32(1)) == 2
