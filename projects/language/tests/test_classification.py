import csv
import os
import shutil
import signal

import pytest
import torch
import transformers
from sklearn.metrics import accuracy_score, f1_score

from toolkit.checkpoint import read_checkpoint
from toolkit.cli import main
from toolkit.engine import DefaultTrainer, HookBase, Preempted, load_task
from toolkit.modeling import hub
from toolkit.testing import check_config, run_difference
from toolkit.utils import PredictionRequest, UserError
from toolkit_language.models import pretrained

LEARN = ["SOLVER.MAX_ITER", 120, "SOLVER.IMS_PER_BATCH", 8, "SOLVER.BASE_LR", 5e-3]


@pytest.fixture
def data(write, rows):
    test = rows(31, 1)[1:]  # Its labels come in another order.
    test[4]["label"] = test[5]["label"]
    return [
        *("DATASETS.TRAIN", write("train.csv", rows(96, 0))),
        *("DATASETS.TEST", write("test.jsonl", test)),
    ], test


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("model", "rank"),
    [("bert", 0), ("gpt2", 0), ("gpt2", 8)],
    ids=["encoder", "decoder without a pad token", "lora"],
)
def test_results_predictions_and_the_exported_pipeline_agree(
    trainer, data, request, tmp_path, model, rank
):
    (opts, test), base = data, tmp_path / "base"
    shutil.copytree(request.getfixturevalue(model), base)
    results = trainer("classify", base, *opts, *LEARN, "LORA.RANK", rank).train()["test"]
    if not rank:
        shutil.rmtree(base)  # The checkpoint has all that it needs.
    checkpoint, folder = str(tmp_path / "run/model_final.pth"), str(tmp_path / "exported")
    assert main(["export", checkpoint, "--format", "transformers", "--output", folder]) == 0
    assert main(["predict", checkpoint, opts[-1], "--output", str(tmp_path / "said.csv")]) == 0

    texts, truth = ([row[name] for row in test] for name in ("text", "label"))
    pipeline = transformers.pipeline("text-classification", folder, device="cpu")
    theirs, ours = pipeline(texts, truncation=True), read_csv(tmp_path / "said.csv")
    said = [each["label"] for each in theirs]
    assert [each["label"] for each in pipeline(texts, truncation=True, batch_size=8)] == said
    assert [row["label"].removeprefix("'") for row in ours] == said
    assert [row["text"] for row in ours] == texts
    scores = [each["score"] for each in theirs]
    assert [float(row["probability"]) for row in ours] == pytest.approx(scores, abs=1e-4)
    assert results["accuracy"] == pytest.approx(accuracy_score(truth, said))
    assert results["macro_f1"] == pytest.approx(f1_score(truth, said, average="macro"))
    assert results["accuracy"] > 2 / 3  # twice that of guessing

    reported = read_csv(tmp_path / "run/test/predictions.csv")
    assert [float(row["probability"]) for row in reported] == pytest.approx(scores, abs=1e-4)
    mistakes = {int(row["index"]) for row in read_csv(tmp_path / "run/test/mistakes.csv")}
    assert mistakes == {index for index in range(30) if said[index] != truth[index]} != set()


def test_predict_takes_texts_and_files_and_refuses_a_missing_file(
    trainer, data, bert, write, tmp_path, capsys
):
    trainer("classify", bert, *data[0]).train()
    command = ["predict", str(tmp_path / "run/model_final.pth"), "--top", "1", "-o", "-"]
    files = write("lines.txt", "my pin\r\n\r\nhotel\r\n"), write("new.csv", "id,body\n1,chip\n")
    capsys.readouterr()
    assert main([*command, "=my card", "", *files]) == 0
    texts = [row["text"] for row in csv.DictReader(capsys.readouterr().out.splitlines())]
    assert texts == ["'=my card", "", "my pin", "hotel", "chip"]
    assert main([*command, "missing.csv"]) == 2
    assert "no file or folder missing.csv" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", ["classify", "finetune"])
def test_embeddings_are_the_input_of_the_head(trainer, data, bert, gpt2, recipe):
    folder, texts = bert if recipe == "classify" else gpt2, ["my card is not here", "pin"]
    task = trainer(recipe, folder, *data[0][:2]).task.eval()
    with torch.no_grad():
        found = dict(task.embed_inputs(PredictionRequest(texts)))
    for text in texts:
        inputs = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
        outputs = task.model.base_model(**inputs)
        theirs = outputs.pooler_output if recipe == "classify" else outputs[0].mean(1)
        torch.testing.assert_close(found[text], theirs[0])


def test_batches_are_grouped_and_padded_to_their_own_longest(trainer, data, bert):
    built = trainer("classify", bert, *data[0])
    steps = built.build_train_loader(built.train_dataset, built.plan).steps(0)
    masks = [next(steps)[0].batch["attention_mask"] for _ in range(24)]
    assert all(mask[:, -1].any() for mask in masks)
    assert sum(mask.sum() for mask in masks) / sum(mask.numel() for mask in masks) > 0.88


class Stopping(DefaultTrainer):
    def build_hooks(self):
        class Stop(HookBase):
            def before_step(self):
                if self.trainer.iter == 2 and self.trainer.output_dir.name == "broken":
                    os.kill(os.getpid(), signal.SIGTERM)

        return [Stop()]


@pytest.mark.parametrize("rank", [0, 2])
def test_resume_is_exact(config, data, bert, tmp_path, rank):
    def train(name):
        opts = ["SOLVER.MAX_ITER", 6, "OUTPUT_DIR", tmp_path / name, "EMA.ENABLED", True]
        cfg = config("classify", bert, *data[0], *opts, "LORA.RANK", rank)
        Stopping(cfg, resume=True).train()
        return tmp_path / name

    with pytest.raises(Preempted):
        train("broken")
    assert run_difference(train("whole"), train("broken")) is None


def test_a_held_out_part_and_balanced_weights_work(trainer, data, bert):
    opts = ["DATASETS.VAL_FRACTION", 0.25, "LOSS.ARGS.weight", "balanced"]
    built = trainer("classify", bert, *data[0][:2], *opts)
    assert built.task.info["class_counts"] == [24, 24, 24]
    assert built.train()["held_out"]["num_samples"] == 24


@pytest.mark.parametrize("rank", [0, 2])
def test_the_head_alone_has_a_higher_rate(trainer, data, bert, rank):
    built = trainer("classify", bert, *data[0], "LORA.RANK", rank)
    groups = built.optimizers["model"].param_groups
    faster = {p for group in groups if group["initial_lr"] > 2e-4 for p in group["params"]}
    assert faster == set(built.model.classifier.parameters())


def test_refusals_before_training(trainer, data, bert, write, tmp_path):
    opts = data[0][:2]
    other = write("other.csv", "text,label\nmy,card\npin,crad\n")
    with pytest.raises(UserError, match=r"other.csv, line 3.*'crad'.*Did you mean card"):
        trainer("classify", bert, *opts, "DATASETS.TEST", other)
    with pytest.raises(UserError, match="at most 32 tokens"):
        trainer("classify", bert, *opts, "TEXT.MAX_LENGTH", 33)
    with pytest.raises(UserError, match=r"knows 30 tokens, but the tokenizer has 257"):
        trainer("classify", bert, *opts, "TEXT.TOKENIZER", "bytes")
    with pytest.raises(UserError, match="there is no folder"):
        trainer("classify", tmp_path / "nowhere", *opts)
    shutil.copytree(bert, tmp_path / "bare", ignore=shutil.ignore_patterns("*token*"))
    with pytest.raises(UserError, match="tokenizer"):
        trainer("classify", tmp_path / "bare", *opts)


def test_a_model_that_is_swayed_by_padding_is_refused(trainer, data, bert, tmp_path):
    # XLNet classifies by the last position, so it needs its padding on the left.
    settings = transformers.XLNetConfig(vocab_size=30, d_model=16, n_layer=1, n_head=2, d_inner=16)
    transformers.XLNetModel(settings).save_pretrained(tmp_path / "xlnet")
    opts = ["TEXT.TOKENIZER", f"hf/{bert}", "OUTPUT_DIR", tmp_path / "other"]
    with pytest.raises(UserError, match="another output if padding follows"):
        trainer("classify", tmp_path / "xlnet", *data[0], *opts)


@pytest.mark.parametrize("kind", [*pretrained._BERT_LAYOUT, "distilbert"])
def test_dropping_the_other_tokens_in_the_last_layer_changes_nothing(kind):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"hidden_dim" if kind == "distilbert" else "intermediate_size": 16}
    settings = transformers.AutoConfig.for_model(kind, vocab_size=20, **sizes)
    model = transformers.AutoModelForSequenceClassification.from_config(settings).double().eval()
    tokens = torch.randint(3, 20, (3, 6))
    mask = (torch.arange(6) < torch.tensor([[6], [4], [2]])).long()

    def outcome():
        logits = model(tokens, attention_mask=mask).logits
        return logits, *torch.autograd.grad(logits.square().sum(), list(model.parameters()))

    plain = outcome()
    pretrained._finish_only_the_first_token(model)
    torch.testing.assert_close(outcome(), plain, atol=1e-12, rtol=1e-9)
    assert model.base_model(tokens).last_hidden_state.shape == (3, 1, 16)


def test_a_stored_config_cannot_name_code_to_run(trainer, data, bert, tmp_path):
    trainer("classify", bert, *data[0]).train()
    stored = read_checkpoint(tmp_path / "run/model_final.pth")["info"]["model_config"]
    code = {"attn_implementation": "someone/kernel", "auto_map": {"AutoModel": "mine.Model"}}
    built = hub.build_config(transformers, stored | code)
    assert built._attn_implementation is None and not hasattr(built, "auto_map")
    assert load_task(tmp_path / "run/model_final.pth").classify(["my card"]).shape == (1, 3)


@pytest.mark.slow
def test_toolkit_check(data, bert):
    opts = ["MODEL.NAME", f"hf/{bert}", "SOLVER.IMS_PER_BATCH", 8, "MODEL.ARGS.dropout", 0]
    check_config("language/classify", [*opts, *data[0]])


def test_two_columns_reach_the_model_as_the_tokenizers_pair(trainer, write, rows, bert, tmp_path):
    texts = rows(24, 0)
    records = [
        {"premise": a["text"] * 3, "hypothesis": b["text"], "label": a["label"]}
        for a, b in zip(texts, reversed(texts), strict=True)
    ]
    data = write("pairs.csv", records)
    built = trainer("classify", bert, "DATASETS.TRAIN", data)
    built.train()
    pairs = [(record["premise"], record["hypothesis"]) for record in records]
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    inputs = tokenizer(
        pairs, truncation=True, max_length=32, padding=True, return_token_type_ids=True
    ).convert_to_tensors("pt")
    batch = built.train_dataset.collate(list(built.train_dataset))
    assert all(torch.equal(batch[name], inputs[name]) for name in inputs)
    assert batch["token_type_ids"].any() and max(batch["lengths"]) == 32

    checkpoint, folder = str(tmp_path / "run/model_final.pth"), str(tmp_path / "exported")
    assert main(["export", checkpoint, "--format", "transformers", "--output", folder]) == 0
    assert main(["predict", checkpoint, data, "--output", str(tmp_path / "said.csv")]) == 0
    pipeline = transformers.pipeline("text-classification", folder, device="cpu")
    theirs = pipeline([{"text": a, "text_pair": b} for a, b in pairs], truncation=True)
    ours = [float(row["probability"]) for row in read_csv(tmp_path / "said.csv")]
    assert ours == pytest.approx([each["score"] for each in theirs], abs=1e-4)
    assert main(["predict", checkpoint, "my card"]) == 2
