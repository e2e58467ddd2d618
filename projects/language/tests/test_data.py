import json
import logging
import os
import pickle
import random
import re
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import tokenizers
import transformers

from toolkit.utils import UserError
from toolkit_language import CausalLanguageTask, TextClassificationTask
from toolkit_language.data import corpus, sources
from toolkit_language.data.tokenizer import Bytes, Characters, Tokenizer


@pytest.fixture
def labelled(config, bert):
    return lambda path, *opts: TextClassificationTask.build_train_dataset(
        config("classify", bert, "DATASETS.TRAIN", path, *opts)
    )


@pytest.fixture
def causal(config):
    return lambda path, *opts, model=None: CausalLanguageTask.build_train_dataset(
        config("finetune" if model else "pretrain", model, "DATASETS.TRAIN", path, *opts)
    )


def contents(dataset):
    items = (dataset[index] for index in range(len(dataset)))
    return [(item["input_ids"].tolist(), dataset.classes[item["labels"]]) for item in items]


def all_tokens(dataset):
    return dataset.tokens.read(0, dataset.tokens.counts["tokens"]).tolist()


def test_every_form_of_a_table_gives_the_tokens_of_transformers(labelled, write, rows, bert):
    data, tokenizer = rows(12, 0), transformers.AutoTokenizer.from_pretrained(bert)
    expected = [(tokenizer(row["text"])["input_ids"], row["label"]) for row in data]
    plain = Path(write("a.csv", data))
    renamed = [{"id": 7, "Intent": row["label"], "Sentence": row["text"]} for row in data]
    odd = [{"x": row["text"], "y": row["label"], "z": 0} for row in data]
    assert contents(labelled(str(plain))) == expected
    assert contents(labelled(write("b.jsonl", data))) == expected
    assert contents(labelled(write("b.json", json.dumps(data, indent=1)))) == expected
    assert contents(labelled(write("c.csv", renamed))) == expected
    assert contents(labelled(write("d.CSV", b"\xef\xbb\xbf" + plain.read_bytes()))) == expected
    assert contents(labelled([write("e.csv", data[:1]), write("f.jsonl", data[1:])])) == expected
    named = "TEXT.COLUMN", "x", "TEXT.LABEL_COLUMN", "y"
    assert contents(labelled(write("g.csv", odd), *named)) == expected


def test_numbers_are_names_and_columns_can_be_joined(labelled, write):
    data = [{"a": "my", "b": "card", "label": label} for label in (3, 3.0, "3", True)]
    dataset = labelled(write("a.jsonl", data), "TEXT.COLUMN", ["a", "b"], "TEXT.PAIR", False)
    assert dataset.classes == ["3", "True"] and dataset.labels.tolist() == [0, 0, 0, 1]
    assert dataset.encoding.tokenizer.decode(dataset[0]["input_ids"].tolist()) == "my card"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "x,y,z\n1,2,3\n", "no column 'text'; its columns are 'x', 'y', 'z'.*TEXT.COLUMN"),
        ("a.csv", "id,text\n1,my\n", "no column of labels.*TEXT.LABEL_COLUMN"),
        ("a.csv", "question,sentence,label\na,b,c\n", "sentence, question.*TEXT.COLUMN"),
        ("a.csv", "text,label,label\na,b,c\n", "two columns are named label"),
        ("a.csv", "text,label\n", "no rows of data"),
        ("a.csv", 'text,label\n"my\ncard",a\npin,\n', "a.csv, line 4: the label is missing"),
        ("a.csv", "text,label\nmy,Card\npin,card\n", "line 3.*nearly the same as 'Card'.*line 2"),
        ("a.jsonl", '{"text": "a", "label": 1}\n\n{"text": "b"}\n', "line 3: the label is missing"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}\n', "line 1: .* is no class"),
        ("a.jsonl", '{"text": "\\ud83d", "label": 1}\n', "line 1.*surrogate"),
        ("a.jsonl", '{"text": "a", "label": 1},\n', "line 1 must be one whole object"),
        ("a.json", '[{"text": "a", "label": "b"}, {"text": "a", "label": "b."}]', "item 2.*same"),
        ("a.jsonl", b'{"text": "a", "label": 1}\n{"text": "\xe9"}', "not UTF-8 text, near"),
        ("a.txt", "my card\n", "running text, which has no labels"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(labelled, write, name, content, message):
    with pytest.raises(UserError, match=message):
        labelled(write(name, content))


def test_cut_empty_and_foreign_texts_are_reported_at_every_start(labelled, write, caplog):
    path = write("a.csv", f"text,label\nmy card,a\n{'pin ' * 40},b\n,a\n{'x ' * 31},b\n")
    for start in "Tokenizing", "come from the cache":
        caplog.clear()
        with caplog.at_level(logging.INFO):
            dataset = labelled(path)
        assert dataset.lengths.tolist() == [4, 32, 2, 32] and dataset[1]["input_ids"][-1] == 3
        assert start in caplog.text and "does not know 43%" in caplog.text
        assert re.search("2 of 4 texts were truncated to 32 tokens.*a.csv, line 3", caplog.text)
        assert re.search("1 of 4 texts are empty.*a.csv, line 4", caplog.text)


def test_the_cache_follows_the_content_and_the_tokenizer(causal, write, gpt2, monkeypatch):
    path, short = write("a.txt", "my card " * 20), ("TEXT.MAX_LENGTH", 8)
    first = causal(path, *short)
    with monkeypatch.context() as patch:
        patch.setattr(Bytes, "encode", None)
        assert causal(write("moved.txt", "my card " * 20)).tokens.path == first.tokens.path
    assert causal(path, *short, model=gpt2).tokens.path != first.tokens.path

    stamp = os.stat(path)
    write("a.txt", "my chip " * 20)
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    changed = causal(path, *short)
    assert bytes(all_tokens(changed)) == b"my chip " * 20
    assert changed.fingerprint != first.fingerprint
    assert all_tokens(pickle.loads(pickle.dumps(changed))) == all_tokens(changed)

    changed.tokens.path.write_bytes(b"cut")
    assert bytes(all_tokens(causal(path, *short))) == b"my chip " * 20


@pytest.mark.parametrize("marks_the_start", [False, True])
def test_a_text_read_in_pieces_has_the_tokens_of_the_whole(
    causal, write, gpt2, rows, monkeypatch, tmp_path, marks_the_start
):
    for module in sources, corpus:
        monkeypatch.setattr(module, "BLOCK", 100)
    gaps = random.Random(0)
    text = "".join(row["text"] + gaps.choice([" ", "\n\n", "  é"]) for row in rows(200, 1))
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2)
    if marks_the_start:  # as Llama's does
        tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Prepend(" ")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    saved = "\ufeff" + text.replace("\n", "\r\n")
    dataset = causal(write("a.txt", saved), "TEXT.TOKENIZER", f"hf/{tmp_path}/tokenizer")
    assert all_tokens(dataset) == tokenizer(text)["input_ids"]


def test_documents_are_packed_with_an_end_between_them(causal, write, tmp_path, caplog):
    write("books/a.txt", "abc")
    write("books/b.jsonl", [{"body": text, "source": "web"} for text in ("de", " ", "fghij")])
    dataset = causal(str(tmp_path / "books"), "TEXT.MAX_LENGTH", 4)
    assert all_tokens(dataset) == [*b"abc", 256, *b"de", 256, *b"fghij"]
    assert [item["labels"].tolist() for item in dataset] == [
        [*b"bc", 256, *b"d"],
        [*b"e", 256, *b"fg"],
    ]
    assert "b.jsonl, line 2. They are left out" in caplog.text


def test_pairs_are_scored_on_the_response_and_cut_from_the_outside(causal, write, caplog):
    pairs = [("ab", "c"), ("abcdefghij", "kl"), ("abcdef", "ghijklmn"), ("", "a")]
    path = write("a.jsonl", [{"instruction": p, "output": r} for p, r in pairs])
    dataset = causal(path, "TEXT.MAX_LENGTH", 7)
    assert [(each["input_ids"].tolist(), each["labels"].tolist()) for each in dataset] == [
        ([*b"abc"], [-100, *b"c", 256]),
        ([*b"fghijkl"], [*[-100] * 4, *b"kl", 256]),
        ([*b"cdefghi"], [*[-100] * 3, *b"ghij"]),
        ([256, *b"a"], [*b"a", 256]),
    ]
    assert "2 of 4 texts were truncated" in caplog.text
    with pytest.raises(UserError, match="cannot mix"):
        causal([path, write("a.txt", "abc")])
    with pytest.raises(UserError, match=r"TEXT.PROMPT_COLUMN"):
        causal(write("b.jsonl", [{"instruction": "a", "question": "b", "output": "c"}]))


def test_an_unknown_character_is_refused_with_its_line(trainer, write):
    data = ["DATASETS.TRAIN", write("a.txt", "ab \n" * 99)]
    data += ["DATASETS.TEST", write("b.txt", "ab ab\n" * 20_000 + "aZ")]
    with pytest.raises(UserError, match=r"b.txt, line 20001 has the character 'Z'.*bytes"):
        trainer("pretrain", None, *data, "TEXT.TOKENIZER", "characters")


@pytest.mark.parametrize("tokenizer", [Bytes(), Characters("\n abé𝄞", has_end=True)])
def test_our_tokenizers_agree_with_their_exported_form(tokenizer):
    text = "ab é\n\n𝄞 a"
    exported = Tokenizer({"definition": tokenizer.backend().to_str(), "special": tokenizer.special})
    tokens = tokenizer.encode([text])[0].tolist()
    assert exported.encode([text])[0].tolist() == tokens and exported.end == tokenizer.end
    assert tokenizer.decode([*tokens, tokenizer.end]) == exported.decode(tokens) == text


@pytest.mark.skipif(sys.platform != "linux", reason="measures Linux's resident pages")
def test_reading_a_corpus_does_not_keep_it_in_memory(causal, write):
    dataset = causal(write("a.txt", "my card is not here\n" * 2**20))
    for index in np.linspace(0, len(dataset) - 1, 64 * 20 + 1, dtype=int):
        dataset[index]
    maps = psutil.Process().memory_maps()
    (resident,) = (each.rss for each in maps if each.path == str(dataset.tokens.path))
    assert resident < dataset.tokens.path.stat().st_size / 5


def test_a_missing_standard_file_says_where_to_get_it(config, tmp_path):
    cfg = config("shakespeare", None, "DATASETS.ROOT", tmp_path, "DATASETS.DOWNLOAD", False)
    with pytest.raises(UserError, match=r"(?s)shakespeare.txt.*https://.*input.txt"):
        CausalLanguageTask.build_train_dataset(cfg)


@pytest.mark.parametrize("columns", [("text", "label"), ("prompt", "response")])
def test_a_column_of_groups_keeps_records_on_one_side(trainer, write, bert, columns):
    first, second = columns
    records = [
        {first: "my " * (n % 4) + "pin " * (n // 4 + 1), second: "ab"[n % 2], "group": n // 4}
        for n in range(16)
    ]
    alone = [{first: "where " * n + "card", second: "ab"[n % 2]} for n in range(4)]
    files = [write("a.csv", records), write("b.jsonl", alone)]
    recipe = ("classify", bert) if first == "text" else ("smoke", None)
    data = "DATASETS.TRAIN", files, "DATASETS.TEST", [], "DATASETS.VAL_FRACTION", 0.4
    held = trainer(*recipe, *data).task.splits.held_out.indices
    counts = np.bincount([row // 4 for row in held if row < 16])
    assert set(counts) - {0} == {4}


@pytest.mark.parametrize("length", [15, 31, 127])
def test_packed_documents_that_were_trained_on_are_found_at_any_offset(trainer, write, length):
    generator = random.Random(0)
    documents = [{"text": generator.randbytes(64).hex()[:length]} for _ in range(24)]
    train = write("train.jsonl", [{"text": "shift"}, *documents[:16]])
    tests = [write("mixed.jsonl", documents[8:12] + documents[16:20])]
    tests.append(write("new.jsonl", documents[16:]))
    results = trainer("smoke", None, "DATASETS.TRAIN", train, "DATASETS.TEST", tests).train()
    # With its end token, the half of the documents that was trained on fills whole windows of 32.
    assert results["mixed"]["num_trained_on"] == 4 * (length + 1) // 32
    assert results["mixed/unseen"]["num_samples"] == results["mixed"]["num_samples"] / 2
    assert "num_trained_on" not in results["new"]
