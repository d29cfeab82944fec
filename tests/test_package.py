"""The public interface: its reference page, and what importing it does."""

import functools
import inspect
import subprocess
import sys

import numpy as np
import pytest

import jaxspec
from jaxspec.sampling.sampler import log_probability
from tests.test_examples import ROOT

RESULTS = ("Completion", "Piece", "Plan", "RequestHandle", "Score", "State")
IMPORT = """
import os, sys, flax.nnx, jax
before = dict(jax.config.values), dict(os.environ), set(sys.modules)
import jaxspec
assert (jax.config.values, os.environ) == before[:2]
jax.config.update("jax_num_cpu_devices", 2)  # refused once a backend has started
print(*set(sys.modules) - before[2])
"""


def signature(function):
    if inspect.isclass(function):  # a Flax module's metaclass hides the constructor's signature
        function = functools.partial(function.__init__, None)
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


@pytest.mark.parametrize("name", jaxspec.__all__)
def test_the_reference_has_every_signature(name):
    wanted = f"`{name}`"
    if name not in RESULTS and not name.endswith("Error"):
        wanted = f"`{name}{signature(getattr(jaxspec, name))}`"
    assert wanted in (ROOT / "docs" / "api.md").read_text()


@pytest.mark.parametrize("name", jaxspec.nn.__all__)
def test_the_reference_has_every_layer(name):
    wanted = name if name == "ForwardPass" else name + signature(getattr(jaxspec.nn, name))
    assert f"`{wanted}`" in (ROOT / "docs" / "api.md").read_text()


def test_importing_changes_no_setting_and_loads_nothing_heavy():
    modules = subprocess.check_output([sys.executable, "-c", IMPORT], text=True).split()
    assert "jaxspec.plan" in modules
    heavy = ("orbax", "huggingface_hub", "tokenizers", "matplotlib", "jax.experimental.pallas")
    assert [module for module in modules if module.startswith(heavy)] == []


def test_the_tests_check_the_annotated_shapes():
    with pytest.raises(TypeError, match=r"log_probability: tokens is int32\[3\]"):
        log_probability(np.zeros((2, 5), np.float32), np.zeros(3, np.int32))
