"""What the model sees of each kind of record."""

import pytest

from jaxspec import PlanError
from jaxspec.text.prompts import encode_prompts, labelled
from tests.support import word_target


def turn(role, content):
    return {"role": role, "content": content}


HI, ANSWER, FRENCH = turn("user", "Hi"), turn("assistant", "Hello"), turn("system", "Speak French")
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]


@pytest.mark.parametrize(
    ("record", "prompt", "left"),
    [
        ({"system": "Speak French", "prompt": "Hi"}, [FRENCH, HI], {}),
        ({"system": "Speak French", "messages": [HI]}, [FRENCH, HI], {}),
        ({"system": "Speak French", "messages": [FRENCH, HI]}, [FRENCH, HI], {}),
        ({"id": 7, "conversations": [HI, ANSWER]}, [HI], {"id": 7}),
        ({"conversations": SHAREGPT * 2}, [HI, ANSWER, HI], {}),
        ({"instruction": "Add", "input": "1, 2", "output": "3"}, "Add\n\n1, 2", {"output": "3"}),
        ({"instruction": "Hi", "history": [["Hi", "Hello"]]}, [HI, ANSWER, HI], {}),
        ({"question": "Hi", "answer": "Hello"}, "Hi", {"answer": "Hello"}),
        ({"prompt": "Hi", "messages": [HI, ANSWER]}, [HI], {"prompt": "Hi"}),
        ({"messages": '[{"role": "user", "content": "Hi"}]'}, [HI], {}),
    ],
)
def test_a_record_gives_its_prompt_and_keeps_the_rest(record, prompt, left):
    (read,) = labelled([record])
    assert (read.prompt, read.fields) == (prompt, left)


def test_tools_belong_to_their_own_record(tmp_path):
    target = word_target(
        tmp_path, "{{ tools[0].name if tools else 'w5' }} {{ messages[0].content }}"
    )
    chat = [turn("user", "w7")]
    records = [{"messages": chat, "tools": [{"name": "w9"}]}, {"messages": chat}]
    assert encode_prompts(target, records) == [[9, 7], [5, 7]]


@pytest.mark.parametrize(
    ("record", "templated", "message"),
    [
        ({"prompt": "Other", "messages": [HI]}, True, "both 'prompt' and 'messages'"),
        ({"system": "Other", "messages": [FRENCH, HI]}, True, "system differs"),
        ({"system": "Other", "input_ids": [5]}, True, "system cannot be added to token ids"),
        ({"system": "Other", "prompt": "Hi"}, False, "system cannot apply to text without"),
        ({"conversations": [{"from": "Zoë", "value": "Hi"}]}, True, "no known speaker"),
    ],
)
def test_no_part_of_a_record_is_dropped_silently(tmp_path, record, templated, message):
    with pytest.raises(PlanError, match=f"Prompt 0: .*{message}"):
        encode_prompts(word_target(tmp_path), [record], templated)
