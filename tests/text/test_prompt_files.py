import pytest

from jaxspec.text.prompt_files import read_prompts
from jaxspec.text.prompts import encode_prompts
from tests.support import tiny_target

CHAT = [{"role": "user", "content": "Zoë"}]
RECORDS = [
    '{"prompt": "café"}',
    '{"turns": ["a\u2028b", "c"]}',
    '{"messages": [{"role": "user", "content": "Zoë"}]}',
    "[1, 2]",
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    for name, text, prompts in (
        ("a.txt", newline.join(["café", "two words", ""]), ["café", "two words"]),
        ("a.jsonl", newline.join(RECORDS), ["café", "a\u2028b", CHAT, [1, 2]]),
        ("a.JSON", f"[{f',{newline}'.join(RECORDS)}]", ["café", "a\u2028b", CHAT, [1, 2]]),
    ):
        (tmp_path / name).write_bytes(text.encode(encoding))
        assert [record.prompt for record in read_prompts(tmp_path / name)] == prompts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'"a"\n\n{"prompt": \n', "line 3: not valid JSON"),
        ("a.jsonl", b'"a"\n{"question": "b"}', r"line 2: the record has the keys \['question'\]"),
        ("a.jsonl", b'{"prompt": ""}', "line 1: .* is not a prompt"),
        ("a.json", b'["a", 5]', "line 1, record 2: 5 is not a prompt"),
        ("a.json", b'\n[\n [1,\n 2],\n "],[\\n",\n\n {}\n]', "line 7, record 3: the record has"),
        ("a.json", b" [ ] ", "holds no prompt"),
        ("a.txt", b"ok\ncaf\xe9", "line 2: this is not UTF-8"),
        ("a.txt", b"\xef\xbb\xbfa\nb\n\xe9", "line 3: this is not UTF-8"),
        (
            "a.jsonl",
            b'{"messages": [{"role": "user", "content": null}]}',
            "line 1: a message has no text",
        ),
        ("a.txt", b"\n\n", "holds no prompt"),
        ("a.txt", None, "cannot be read"),
    ],
)
def test_a_bad_record_is_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_prompts(tmp_path / name)


def test_a_record_that_the_target_cannot_read_is_named(tmp_path):
    (tmp_path / "a.jsonl").write_text("[1]\n\n[1, 64]\n")
    with pytest.raises(ValueError, match=r"a\.jsonl, line 3 holds the id 64"):
        encode_prompts(tiny_target(), read_prompts(tmp_path / "a.jsonl"))
