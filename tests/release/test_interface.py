"""A program written against a release keeps working: its imports, arguments and flags."""

import json
import pydoc
import subprocess
import sys
from pathlib import Path

import pytest

from jaxspec.cli.arguments import parser
from jaxspec.text.prompt_files import read_prompts
from tests.release import calls

RELEASED = json.loads((Path(__file__).parent / "55e30f1" / "interface.json").read_text())
# The default seed gave every sequence the same noise, which was a wrong result.
for function in ("generate", "stream", "prefill"):
    RELEASED["parameters"][f"jaxspec.{function}"]["seed"][1] = "None"
for decoding_command in ("generate", "check", "bench"):
    RELEASED["flags"][decoding_command]["--seed"]["default"] = None


def test_every_released_import_works_in_a_new_process():
    # The kernels come first, since their import must not rely on jaxspec's.
    subprocess.run([sys.executable, "-c", "\n".join(RELEASED["imports"][::-1])], check=True)


@pytest.mark.parametrize("name", RELEASED["parameters"])
def test_a_public_name_takes_its_released_arguments(name):
    released, present = RELEASED["parameters"][name], calls.parameters(pydoc.locate(name))
    assert {key: present.get(key) for key in released} == released
    positional = [key for key, (kind, _) in released.items() if kind != "KEYWORD_ONLY"]
    assert list(present)[: len(positional)] == positional
    assert all(default is not None for key, (_, default) in present.items() if key not in released)


@pytest.mark.parametrize("name", RELEASED["members"])
def test_a_public_class_has_its_released_members(name):
    assert set(RELEASED["members"][name]) <= set(calls.members(pydoc.locate(name)))


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_takes_its_released_flags(command):
    for flag, released in RELEASED["flags"][command].items():
        present = calls.flags()[command][flag]
        assert set(released["choices"]) <= set(present["choices"]), flag
        assert present | {"choices": released["choices"]} == released, flag


def test_released_abbreviations_of_flags_work():
    given = parser().parse_args(["generate", "--temp", "0.5", "--prompt", "a", "--prompts", "b"])
    assert (given.temperature, given.prompts, given.prompt) == (0.5, ["a", "b"], [])


def test_a_prompt_from_a_file_unpacks_as_a_pair(tmp_path):
    (tmp_path / "a.txt").write_text("Hello")
    ((place, prompt),) = read_prompts(tmp_path / "a.txt")
    assert (place, prompt) == (f"{tmp_path / 'a.txt'}, line 1", "Hello")
