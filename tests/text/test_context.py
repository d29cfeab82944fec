"""An output is decoded as the continuation of its prompt."""

import numpy as np
import pytest

import jaxspec
from jaxspec.text.detokenizer import OutputDecoder
from jaxspec.text.stop_strings import StopStrings, listed_strings
from tests import tokenizer_files as files


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False}
    folder = files.write(tmp_path_factory.mktemp("pieces"), files.sentencepiece(), settings)
    return jaxspec.load_target(folder, weights="abstract").tokenizer


@pytest.mark.parametrize(
    ("prompt", "text"),
    [("the tide", " comes in"), ("the 日", " comes in"), ("in</s>", " comes in"), ("", "comes in")],
)
def test_the_first_space_is_kept_after_any_text(tokenizer, prompt, text):
    output = tokenizer.encode("comes in", add_special_tokens=False)
    assert OutputDecoder(tokenizer, tokenizer.encode(prompt)).decode(output) == text


def test_a_stop_string_may_begin_with_that_space(tokenizer):
    _, *prompt, comes, into = tokenizer.encode("the tide comes in")
    strings = StopStrings(listed_strings(np.array(["never", " comes"])), tokenizer, 0)
    assert strings.watcher(OutputDecoder(tokenizer, prompt))(np.array([comes, into])) == (1, "")
