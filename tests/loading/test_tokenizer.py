import pytest

from jaxspec import PlanError, load_target
from jaxspec.text.prompts import encode_prompts
from tests.support import CHAT_TEMPLATE, add_tokenizer, golden_copy


def target_with(tmp_path, template):
    folder = add_tokenizer(golden_copy(tmp_path, "target"), template=template)
    return load_target(folder, weights="abstract")


def test_template_spellings(tmp_path):
    named = [{"name": "tools", "template": "w9"}, {"name": "default", "template": CHAT_TEMPLATE}]
    assert encode_prompts(target_with(tmp_path, named), ["w7"]) == [[1, 3, 7, 4]]
    assert encode_prompts(target_with(tmp_path, named), ["w7"], "tools") == [[9]]
    assert encode_prompts(target_with(tmp_path, None), ["w7"]) == [[7]]

    file = (
        "{% generation %}{{ messages[0].content }} {{ extra }}{% endgeneration %} {{ eos_token }}"
    )
    (tmp_path / "target" / "chat_template.jinja").write_text(file)
    target = target_with(tmp_path, CHAT_TEMPLATE)
    assert encode_prompts(target, ["w7"], template_variables={"extra": "w8"}) == [[7, 8, 2]]


@pytest.mark.parametrize(
    ("template", "prompt", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "w7", "unsafe"),
        ("{{ messages.append(1) }}", "w7", "unsafe"),
        ("{{ dict.clear(messages[0]) }}", "w7", "no attribute 'clear'"),
        ("{{ namespace(__html__=1) }}", "w7", "unsafe"),
        ("{% set ns = namespace() %}{% set ns._a = 1 %}", "w7", "unsafe"),
        ("{% for i in range(99999) %}{{ 'w7 ' * 999 }}{% endfor %}", "w7", "beyond the limit"),
        (CHAT_TEMPLATE, [{"role": "user", "content": [{"type": "image"}]}], "type 'image'"),
        ("{{ raise_exception('roles must alternate') }}", "w7", "roles must alternate"),
        ("{% if %}", "w7", "chat template failed"),
        (None, [{"role": "user", "content": "w7"}], "no chat template"),
        (CHAT_TEMPLATE, [{"text": "w7"}], "role and a content"),
        (CHAT_TEMPLATE, "\udc80", "not valid Unicode"),
    ],
)
def test_template_errors_name_the_prompt(tmp_path, template, prompt, message):
    with pytest.raises(PlanError, match=f"Prompt 1: .*{message}"):
        encode_prompts(target_with(tmp_path, template), [[5], prompt])
