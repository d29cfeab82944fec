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
        ({"prompt": '[{"role": "user", "content": "Hi"}]'}, [HI], {}),
        ({"prompt": '[{"role": "user"}] is what?'}, '[{"role": "user"}] is what?', {}),
        ({"instruction": "Add", "input": float("nan")}, "Add", {"input": None}),
        ({"instruction": "Sort", "input": "[]", "tools": "[]"}, "Sort\n\n[]", {"tools": "[]"}),
        ({"role": "teacher", "prompt": "Hi"}, "Hi", {"role": "teacher"}),
        ({"System Prompt": "Speak French", "Prompt": "Hi"}, [FRENCH, HI], {}),
        ({"history": [("Hi", "Hello")], "messages": (FRENCH, HI)}, [FRENCH, HI, ANSWER, HI], {}),
        ({"turns": ["Hi", "More"]}, "Hi", {"turns": ["Hi", "More"]}),
        ({"turns": [{"content": "Hi"}]}, "Hi", {"turns": [{"content": "Hi"}]}),
        ({"input_ids": [0, 0, 7, 8], "attention_mask": [0, 0, 1, 1]}, [7, 8], {}),
        (SHAREGPT, [HI], {}),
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
    ("fields", "variables"),
    [
        ({"chat_template_kwargs": {"mine": 1, "of_other_rows": None}}, {"mine": 1}),
        ({"add_generation_prompt": "FALSE"}, {"add_generation_prompt": False}),
        (
            {"functions": [{"name": "f"}]},
            {"tools": [{"type": "function", "function": {"name": "f"}}]},
        ),
    ],
)
def test_a_record_has_its_own_variables(fields, variables):
    assert labelled([{"prompt": "Hi"} | fields])[0].variables == variables


def test_a_begun_answer_is_kept_for_the_model_to_continue(tmp_path):
    target, begun = word_target(tmp_path), {"continue_final_message": True}
    record = {"conversations": [turn("user", "w7"), turn("assistant", "w8")]}
    assert encode_prompts(target, [record, record | begun]) == [[1, 3, 7, 4], [1, 3, 7, 1, 4, 8]]
    assert encode_prompts(target, [record], True, begun) == [[1, 3, 7, 1, 4, 8]]


def test_a_part_is_not_lost_because_its_text_occurs_elsewhere(tmp_path):
    template = "{% for m in messages if m.content is string %}{{ m.content }} {% endfor %}"
    chat = [turn("user", "w7 w8"), turn("user", [{"type": "text", "text": "w8"}])]
    assert encode_prompts(word_target(tmp_path, template), [chat]) == [[7, 8, 8]]


def test_what_the_model_will_not_see_gives_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="but not its 'context'"):
        labelled([{"prompt": "Sum it up", "context": "A story"}])
    with pytest.warns(UserWarning, match="does not see tools"):
        encode_prompts(word_target(tmp_path), ["w7"], False, {"tools": [{"name": "f"}]})


@pytest.mark.parametrize(
    ("record", "templated", "message"),
    [
        ({"prompt": "Other", "messages": [HI]}, True, "both 'prompt' and 'messages'"),
        ({"system": "Other", "messages": [FRENCH, HI]}, True, "system differs"),
        ({"question": "Which?", "A": "x", "B": "y"}, True, "both 'question' and 'b'"),
        ({"instruction": "Pick", "options": ["x"]}, True, "both 'instruction' and 'options'"),
        ({"prompt": "[{'role': 'user', 'content': 'Hi'}]"}, True, "prompt is not valid JSON"),
        ({"system": "Other", "input_ids": [5]}, True, "system cannot be added to token ids"),
        ({"system": "Other", "prompt": "Hi"}, False, "system cannot apply to text without"),
        ({"conversations": [{"from": "Zoë", "value": "Hi"}]}, True, "no known speaker"),
    ],
)
def test_no_part_of_a_record_is_dropped_silently(tmp_path, record, templated, message):
    with pytest.raises(PlanError, match=f"Prompt 0: .*{message}"):
        encode_prompts(word_target(tmp_path), [record], templated)
