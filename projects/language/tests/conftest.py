"""Tiny models of transformers in local folders, and small files to train them on."""

import csv
import json
import random

import pytest
import tokenizers
import torch
import transformers

from toolkit.config import load_config
from toolkit.engine import DefaultTrainer

TOPICS = {
    "card": ["card", "pin", "chip"],
    "money, in": ["salary", "refund", "deposit"],
    "=travel": ["abroad", "flight", "hotel"],
}
FILLER = ["my", "the", "is", "where", "why", "not", "here", "please", "it's", "12"]


def make_rows(count, seed):
    generator, rows = random.Random(seed), []
    for index in range(count):
        label = list(TOPICS)[index % 3]
        words = generator.choices(FILLER, k=generator.randint(0, 9))
        words += generator.choices(TOPICS[label], k=2)
        generator.shuffle(words)
        rows.append({"text": " ".join(words) + generator.choice(["?", ',\n"now"']), "label": label})
    return rows


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def rows():
    return make_rows


@pytest.fixture
def write(tmp_path):
    """`write(name, content)`: text as it is, and records by the name's suffix."""

    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        elif path.suffix == ".csv":
            with path.open("w", newline="") as file:
                writer = csv.DictWriter(file, list(content[0]))
                writer.writeheader()
                writer.writerows(content)
        else:
            path.write_text("".join(json.dumps(record) + "\n" for record in content))
        return str(path)

    return save


@pytest.fixture
def config(tmp_path):
    """`config(recipe, model's folder or None, KEY, VALUE, ...)`."""

    def load(recipe, model, *opts):
        named = ["MODEL.NAME", f"hf/{model}"] if model else []
        quick = ["SOLVER.IMS_PER_BATCH", 4, "SOLVER.MAX_ITER", 4, "TEST.EVAL_PERIOD", 0]
        quick += ["TEXT.SAMPLE.PERIOD", 0, "TENSORBOARD.ENABLED", False, "MODEL.DEVICE", "cpu"]
        return load_config(
            f"language/{recipe}", ["OUTPUT_DIR", tmp_path / "run", *named, *quick, *opts]
        )

    return load


@pytest.fixture
def trainer(config):
    return lambda *arguments: DefaultTrainer(config(*arguments), resume=True)


def save(folder, model_class, model_config, backend, **special):
    torch.manual_seed(0)
    model_class(model_config).save_pretrained(folder)
    names = ["input_ids", "attention_mask"]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=names, **special
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """An encoder without a head, which takes 32 tokens."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *FILLER, "it", "s", "now", *"?,\"'"]
    words += [word for topic in TOPICS.values() for word in topic]
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.normalizer = tokenizers.normalizers.BertNormalizer()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    backend.enable_truncation(8)  # Some published tokenizers are saved so.
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    settings = transformers.BertConfig(
        vocab_size=len(words),
        initializer_range=0.15,
        intermediate_size=32,
        max_position_embeddings=32,
        **sizes,
    )
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep")}
    return save(
        tmp_path_factory.mktemp("bert"), transformers.BertModel, settings, backend, **special
    )


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    """A decoder that takes 32 tokens, and whose tokenizer has no pad token."""
    backend = tokenizers.ByteLevelBPETokenizer()
    texts = [row["text"] for row in make_rows(60, 0)]
    backend.train_from_iterator(texts, 330, special_tokens=["<|endoftext|>"], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    settings = transformers.GPT2Config(
        vocab_size=backend.get_vocab_size(),
        n_positions=32,
        n_embd=32,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
        initializer_range=0.1,
    )
    folder, kind = tmp_path_factory.mktemp("gpt2"), transformers.GPT2LMHeadModel
    return save(folder, kind, settings, backend, eos_token="<|endoftext|>")
