"""Prompts as pandas and `datasets` hold and write them."""

import pytest

from jaxspec import PlanError
from jaxspec.text.prompt_files import read_prompts
from jaxspec.text.prompts import encode_prompts, labelled
from tests.support import word_target

pandas, datasets = map(pytest.importorskip, ("pandas", "datasets"))

TEXTS = ['w7, "w8"\nw9', "w10; w11"]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]


@pytest.mark.parametrize("column", [{"prompt": TEXTS}, {"messages": CHATS}])
def test_a_table_or_its_column_gives_one_prompt_for_each_row(tmp_path, column):
    target, (name,) = word_target(tmp_path), column
    data = datasets.Dataset.from_dict({"id": [4, 5], "system": [None, None]} | column)
    frame, expected = data.to_pandas(), encode_prompts(target, TEXTS)
    for prompts in (data, data[name], data.data.table, data.data[name], frame, frame[name]):
        assert encode_prompts(target, prompts) == expected
    assert encode_prompts(target, data.with_format("pandas")) == expected
    assert encode_prompts(target, [row for _, row in frame.iterrows()]) == expected
    assert encode_prompts(target, frame.iloc[::-1][name]) == expected[::-1]


def test_a_table_without_prompts_is_refused_by_its_columns():
    with pytest.raises(PlanError, match=r"Prompt 0: .*\['id', 'words'\]"):
        labelled(pandas.DataFrame({"id": [1], "words": ["w7"]}))
    with pytest.raises(PlanError, match=r"Prompt 1: .*'prompt' is missing or empty"):
        labelled(pandas.DataFrame({"prompt": ["w7", None]}))
    with pytest.raises(PlanError, match="one row of a table"):
        labelled(pandas.DataFrame({"id": ["a"], "prompt": ["w7"]}).iloc[0])


def test_what_pandas_writes_is_read(tmp_path):
    frame = pandas.DataFrame({"id": ["a", "b"], "prompt": TEXTS})
    frame.to_csv(tmp_path / "a.csv")
    frame[["prompt"]].to_csv(tmp_path / "b.csv", index=False, sep=";", encoding="utf-8-sig")
    frame.to_csv(tmp_path / "c.tsv", index=False, sep="\t", encoding="utf-16")
    frame.to_json(tmp_path / "d.json", orient="records", indent=2)
    frame.to_json(tmp_path / "e.json", orient="records", lines=True)
    for path in tmp_path.iterdir():
        assert [record.prompt for record in read_prompts(path)] == TEXTS, path.name
    frame.to_parquet(tmp_path / "f.parquet")
    with pytest.raises(PlanError, match=r"f\.parquet is a Parquet file\. Export it"):
        read_prompts(tmp_path / "f.parquet")
