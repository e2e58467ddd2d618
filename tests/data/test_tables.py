"""Tables in every format, and the way from their columns to targets."""

import csv
import json
import tracemalloc

import pytest

from toolkit.data import read_targets
from toolkit.utils import UserError
from toolkit.utils.tables import read_table

TEXTS = ['"Great" he said', "plain, really", '"opens', "between", 'closes"', '"whole"']
RECORDS = [{"text": text, "label": "ab"[i % 2]} for i, text in enumerate([*TEXTS, "two\nlines"])]


@pytest.fixture
def table(tmp_path):
    def table(text, name="t.csv"):
        (tmp_path / name).write_text(text)
        return read_table(tmp_path / name, ["text"])

    return table


def records(table):
    return [dict(record) for _, record in table.rows()]


def targets(table, kind, **options):
    found = read_targets(table, kind, "ARGS.label", ignore=["text"], **options)
    if found.vectors is None:
        return [found.names[label] for label in found.labels]
    return dict(zip(found.names, found.vectors[found.labels].T.tolist(), strict=True))


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "json", "parquet", "arrow", "list"])
def test_every_format_gives_the_same_records_and_targets(tmp_path, monkeypatch, suffix):
    source = tmp_path / f"t.{suffix}"
    if suffix in ("csv", "tsv"):
        with source.open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, ["text", "label"], delimiter=",\t"[suffix == "tsv"])
            writer.writeheader()
            writer.writerows(RECORDS)
    elif suffix == "parquet":
        datasets = pytest.importorskip("datasets")
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
        datasets.Dataset.from_list(RECORDS).to_parquet(source)
    elif suffix == "arrow":
        pytest.importorskip("pandas").DataFrame(RECORDS).to_feather(source)
    elif suffix == "list":
        source = RECORDS
    else:
        lines = "\n\n".join(map(json.dumps, RECORDS))
        source.write_text(json.dumps(RECORDS, indent=1) if suffix == "json" else lines)
    table = read_table(source)
    assert table.columns == ["text", "label"] and records(table) == RECORDS
    assert targets(table, "class") == list("abababa")


@pytest.mark.parametrize("texts", [TEXTS, TEXTS[2:], TEXTS[2:3]])
@pytest.mark.parametrize("order", [["text", "label"], ["label", "text"]])
def test_quotes_in_an_unquoted_tsv_are_text(table, texts, order):
    rows = [{"text": text, "label": "a"} for text in texts]
    lines = [order, *([row[name] for name in order] for row in rows)]
    assert records(table("\n".join(map("\t".join, lines)), "t.tsv")) == rows


def test_one_column_with_quotes_around_several_lines_is_ambiguous(table):
    assert records(table("text\na, b\nc, d\n", "t.tsv")) == [{"text": "a, b"}, {"text": "c, d"}]
    with pytest.raises(UserError, match="line 3: the quotes may enclose"):
        records(table('text\n"a\nb"\n', "t.tsv"))


def test_json_keeps_nested_values_and_names_a_broken_line(table):
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    assert records(table(json.dumps(chat), "t.jsonl")) == [chat]
    with pytest.raises(UserError, match="line 2 must be one whole object"):
        records(table('{"a": 1}\n{"a": \n', "t.jsonl"))
    with pytest.raises(UserError, match="line 1: 'messages' is a list"):
        table(json.dumps(chat), "t.jsonl").text(1, chat, "messages")


@pytest.mark.parametrize(("name", "line"), [("t.tsv", "{}\ta\n"), ("t.jsonl", '{{"a": "{}"}}\n')])
def test_a_big_file_is_not_held_in_memory(table, name, line):
    big = table(line.format("word") + line.format("word " * 2000) * 1000, name)
    tracemalloc.start()
    count = sum(1 for _ in big.rows())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count >= 1000 and peak < 2**20


CHEXPERT = "text,Sex,Age,Edema,Mass\nt,F,68,1.0,\nt,M,87,-1.0,0.0\nt,M,41,,1.0\n"


@pytest.mark.parametrize(
    ("text", "kind", "options", "expected"),
    [
        ("text,label,class_name\nt,0,cat\nt,1,dog\n", "class", {}, ["0", "1"]),
        ("text,class_0,class_1\nt,0,1\nt,1,0\n", "class", {}, ["class_1", "class_0"]),
        ("text,label\nt,NA\nt,EU\n", "class", {"classes": ["EU", "NA"]}, ["NA", "EU"]),
        ("text,target,target_2,age\nt,1,2,3\n", "numbers", {}, {"target": [1], "target_2": [2]}),
        ("text,label,label_2\nt,1,0\nt,0,0\n", "sets", {}, {"label": [1, 0], "label_2": [0, 0]}),
        ("text,bus,train\nt,1.00e+00,0\n", "sets", {}, {"bus": [1], "train": [0]}),
        ("text,label,label_text\nt,0,cat\nt,1,dog\n", "class", {}, ["0", "1"]),
        ("text,tags\nt,None\nt,a\n", "sets", {}, {"a": [0, 1]}),
        ("id,a,index\n0,1,0\n1,1,0\n2,0,1\n", "sets", {}, {"a": [1, 1, 0], "index": [0, 0, 1]}),
        ("text,C,C++\nt,1,0\n", "sets", {}, {"C": [1], "C++": [0]}),
        ("text,a,group\nt,1,1\n", "sets", {"label": ["a", "group"]}, {"a": [1], "group": [1]}),
        ("text,a,b,group\nt,1,0,ann\n", "sets", {"names": ["b"]}, {"b": [0]}),
        ("text,a,b,group\nt,1,0,ann\n", "sets", {}, {"a": [1], "b": [0]}),
        ("text,tags\nt,0 1\nt,0 0\n", "sets", {"classes": "ab"}, {"a": [0, 0], "b": [1, 0]}),
        (CHEXPERT, "sets", {"label": ["edema"], "uncertain": 1}, {"Edema": [1, 1, 0]}),
        (CHEXPERT, "sets", {"label": ["edema"], "uncertain": 0}, {"Edema": [1, 0, 0]}),
    ],
)
def test_what_the_user_or_the_data_settles_is_read(table, text, kind, options, expected):
    assert targets(table(text), kind, **options) == expected


def test_a_label_that_only_later_records_have_is_not_dropped(table):
    text = '{"label": "a"}\n{"label": "a", "label_2": "b"}\n'
    assert targets(table(text, "t.jsonl"), "sets") == {"a": [1, 1], "b": [0, 1]}


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        ("text,label,label_2\nt,a,b\nt,a,c\n", "class", "learn: label, label_2. .*ARGS.label"),
        ("text,label,category\nt,a,b\nt,a,c\n", "class", "learn: label, category"),
        ("text,label\nt,a\nt,NA\n", "class", "line 3: the label is missing"),
        ("text,split\nt,train\nt,test\n", "class", "learn: split"),
        ("text,id\nt,1\n", "class", "no column of labels, only text, id"),
        ("text,price,patient_id\nt,1.5,7\n", "numbers", "learn: price, patient_id"),
        ("text,price,year\nt,$5,1999\n", "numbers", "learn: price, year"),
        ("text,solo,pair,group\nt,1,0,0\nt,0,1,1\n", "sets", "learn: solo, pair, group"),
        ("text,label,label_2,group\nt,1,0,0\nt,0,1,1\n", "sets", "learn: label, label_2, group"),
        ("text,a,b,is_valid\nt,1,0,0\nt,0,1,1\n", "sets", "learn: a, b, is_valid"),
        ("text,a,b,c\nt,1,0,0\nt,0,1,?\n", "sets", "learn: a, b, c"),
        ("text,a,b,c\nt,1,0,0.8\n", "sets", "learn: a, b, c"),
        ("text,label,rust,scab\nt,leaf,0,1\n", "sets", "learn: label, rust, scab"),
        ("text,label,secondLabel\nt,a,b\n", "sets", "learn: label, secondLabel"),
        ("text,class,class_b\nt,a,b\nt,a,c\n", "class", "learn: class, class_b"),
        ("text,patient_id\nt,7\n", "numbers", "learn: patient_id"),
        ("text,labels,tags\nt,a,b\n", "sets", "learn: labels, tags"),
        ("text,a,b,c\nt,1,0,-1\n", "sets", "line 2: c is '-1'.*ARGS.uncertain"),
        ("text,a,b,c\nt,1,0,NA\n", "sets", "line 2: c is 'NA'.*ARGS.uncertain"),
        ("text,tag_1,tag_2\nt,0,0\nt,1,2\n", "sets", "line 3: tag_2 is '2'"),
        (CHEXPERT, "sets", r'learn: Sex, Age, Edema, Mass.*\["Edema", "Mass"\]'),
    ],
)
def test_what_nothing_settles_is_refused(table, text, kind, message):
    with pytest.raises(UserError, match=message):
        targets(table(text), kind)
