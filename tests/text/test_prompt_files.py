import gzip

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
        ("a.jsonlines", newline.join(RECORDS[:1] * 2), ["café"] * 2),
        ("a.jsonl.txt", newline.join(RECORDS[:1] * 2), ["café"] * 2),
        ("a.csv", newline.join(["prompt", "café", '"a, ""b"""']), ["café", 'a, "b"']),
        ("a.JSON", f"[{f',{newline}'.join(RECORDS)}]", ["café", "a\u2028b", CHAT, [1, 2]]),
    ):
        (tmp_path / name).write_bytes(text.encode(encoding))
        assert [record.prompt for record in read_prompts(tmp_path / name)] == prompts


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'prompt\nWhy?\n"Two\nlines"\n'),
        ("a.csv", 'id;Prompt \r\n1;Why?\r\n;\r\n2;"Two\r\nlines"'),
        ("a.csv", 'sep=;\nprompt;\nWhy?;\n"Two\nlines";'),
        ("a.csv", 'A title,,\n,question,answer\n0,Why?,So\n1,"Two\nlines",'),
        ("a.csv", 'id, prompt\n1, Why?\n2, "Two\nlines"'),
        ("a.tsv", 'prompt\tid\nWhy?\t1\n"Two\nlines"\t2'),
    ],
)
def test_a_table_gives_one_prompt_for_each_row(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert [record.prompt for record in read_prompts(tmp_path / name)] == ["Why?", "Two\nlines"]


def test_the_flags_settle_an_ambiguous_file(tmp_path):
    (path := tmp_path / "list").write_text("prompt,words\na,b")
    assert [record.prompt for record in read_prompts(path, form="text")] == ["prompt,words", "a,b"]
    (record,) = read_prompts(path, "words", "csv")
    assert (record.prompt, record.fields) == ("b", {"prompt": "a"})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'"a"\n\n{"prompt": \n', "line 3: not valid JSON"),
        ("a.jsonl", b'"a"\n{"words": "b"}', r"line 2: .*\['words'\].*--prompt-field"),
        ("a.jsonl", b'{"prompt": ""}', "line 1: .*'prompt' is missing or empty"),
        ("a.json", b'["a", 5]', "line 1, record 2: 5 is not a prompt"),
        ("a.json", b'\n[\n [1,\n 2],\n "],[\\n",\n\n {}\n]', "line 7, record 3: the record has"),
        ("a.json", b" [ ] ", "holds no prompt"),
        ("a.txt", b"ok\ncaf\xe9", "line 2: this is not UTF-8"),
        ("a.txt", b"\xef\xbb\xbfa\nb\n\xe9", "line 3: this is not UTF-8"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "line 1: .* a role and a content"),
        ("a.jsonl", b'{"question": "a", "text": "b"}', "both 'question' and 'text'"),
        ("a.jsonl", b'{"question": "a", "choices": ["b"]}', "both 'question' and 'choices'"),
        pytest.param("a.json", b"[" * 100_000, "nested beyond the limit of 100", id="nested"),
        ("a.csv", b"Why?\nHow?", "line 1: .*no header.*--prompt-field.*--prompt-format text"),
        ("a.csv", b",kind,body\n0,question,A\n1,chat,B", "line 1: .*no header"),
        ("a.csv", b"turns\n[]", "line 2: .*'turns' is missing or empty"),
        ("a.csv", b"id,prompt\n1,a\n2,b, c", "line 3: the row has more cells"),
        ("a.csv", b'prompt\n"a\nb', "line 2: a quoted cell is not closed"),
        ("a.csv", b"id,prompt\n1,\n", "line 2: .*'prompt' is missing or empty"),
        ("a.csv", b"prompt,prompt\na,b", "two columns are named 'prompt'"),
        (
            "a.txt",
            b"id,prompt\n1,a",
            "line 1: this looks like a table's header.*--prompt-format csv",
        ),
        ("records", b'{"prompt": "a"}\n', "line 1: this looks like JSON.*--prompt-format json"),
        ("a.jsonl.gz", gzip.compress(b'"a"', mtime=0), "compressed with gzip. Decompress"),
        ("a.xlsx", b"PK\x03\x04\x14\x00", "an Excel workbook.*Save it as CSV"),
        ("a.parquet", b"PAR1\x15\x00", "a Parquet file. Export it"),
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
