"""A Hugging Face tokenizer object as a custom target's tokenizer."""

import pytest
import tokenizers

from jaxspec.text.detokenizer import Detokenizer, OutputDecoder
from jaxspec.text.hugging_face import as_tokenizer
from jaxspec.text.prompts import encode_prompts
from tests.support import CHAT_TEMPLATE, VOCAB, add_tokenizer
from tests.targets.custom_models import tiny_gpt2

CHAT = [{"role": "user", "content": "w7 w8"}]


def test_a_tokenizers_object_is_copied_without_its_truncation(tmp_path):
    given = tokenizers.Tokenizer.from_file(str(add_tokenizer(tmp_path, VOCAB) / "tokenizer.json"))
    if hasattr(given, "enable_truncation"):
        given.enable_truncation(2)
    target = tiny_gpt2(tokenizer=given)
    assert encode_prompts(target, ["w5 w9 </s>"]) == [[5, 9, 2]]
    assert (target.tokenizer.decode([5, 2, 9]), target.stop_ids) == ("w5 w9", ())


def test_a_transformers_tokenizer_keeps_its_templates_and_its_changes(tmp_path):
    transformers = pytest.importorskip("transformers")
    path = add_tokenizer(tmp_path, VOCAB - 1) / "tokenizer.json"
    options = {"bos_token": "<s>", "chat_template": CHAT_TEMPLATE}
    given = transformers.PreTrainedTokenizerFast(tokenizer_file=str(path), **options)
    given.add_special_tokens({"eos_token": "<end>"})
    target = tiny_gpt2(tokenizer=given)
    assert target.stop_ids == (VOCAB - 1,)
    wanted = given.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert encode_prompts(target, [CHAT]) == [wanted] == [[1, 3, 7, 8, 4]]
    given.chat_template = {"default": "w5<end>", "other": CHAT_TEMPLATE}
    assert encode_prompts(target, [CHAT]) == [wanted]
    target.tokenizer = given
    assert encode_prompts(target, [CHAT]) == [[5, VOCAB - 1]]
    assert target.tokenizer.encode_chat(CHAT, chat_template="other") == wanted


def test_a_transformers_tokenizer_in_python_encodes_and_streams():
    given = pytest.importorskip("transformers").ByT5Tokenizer()
    tokenizer, text = as_tokenizer(given), "Un café , 東京 🙂."
    ids = tokenizer.encode(text)
    assert (ids, tokenizer.end_id) == (given.encode(text), given.eos_token_id)
    assert tokenizer.encode(text, add_special_tokens=False) == ids[:-1]
    assert tokenizer.decode([*ids, 1000]) == text
    stream = Detokenizer(OutputDecoder(tokenizer, ids[:2]))
    for token in ids[2:]:
        stream.add([token], [False])
    assert stream.text == text[2:]
