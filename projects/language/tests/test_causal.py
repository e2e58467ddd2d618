import json
import math
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.functional import cross_entropy

from toolkit.checkpoint import read_checkpoint
from toolkit.cli import main
from toolkit.engine import DefaultTrainer, load_task
from toolkit.testing import check_config
from toolkit.utils import UserError
from toolkit_language import GPT
from toolkit_language.generation import Generator


@pytest.fixture
def book(write, rows):
    text = "\n".join(row["text"] for row in rows(40, 2))
    path = write("book.txt", text)
    return ["DATASETS.TRAIN", path, "DATASETS.TEST", path], text


@pytest.fixture
def pairs(write, rows):
    records = [{"prompt": row["label"] + "?", "response": row["text"]} for row in rows(23, 3)]
    path = write("pairs.jsonl", records)
    return ["DATASETS.TRAIN", path, "DATASETS.TEST", path], records


def exported(tmp_path):
    command = ["export", str(tmp_path / "run/model_final.pth"), "--format", "transformers"]
    assert main([*command, "--output", str(tmp_path / "exported")]) == 0
    return transformers.pipeline("text-generation", str(tmp_path / "exported"), device="cpu")


def run_again(tmp_path, processes, *opts):
    """The results and the output of the run's config on several processes."""
    command = [sys.executable, "-m", "toolkit", "train", "--num-procs", str(processes)]
    command += ["--config-file", tmp_path / "run/config.yaml", "OUTPUT_DIR", tmp_path / "again"]
    done = subprocess.run([*command, *opts], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((tmp_path / "again/results.json").read_text()), done.stdout


def losses_of(folder):
    rows = map(json.loads, (folder / "metrics.json").read_text().splitlines())
    return [row["loss"] for row in rows if "loss" in row]


@pytest.mark.parametrize("recipe", ["finetune", "lora", "pretrain"])
def test_perplexity_and_continuations_are_those_of_transformers(
    trainer, book, gpt2, tmp_path, recipe
):
    opts = [*book[0], "TEXT.MAX_LENGTH", 24, "SOLVER.BASE_LR", 0.01, "SOLVER.MAX_ITER", 20]
    results = trainer(recipe, None if recipe == "pretrain" else gpt2, *opts).train()["book"]
    pipeline = exported(tmp_path)
    tokens = pipeline.tokenizer(book[1], return_tensors="pt")["input_ids"][0]
    windows = zip(tokens[:-1].split(24), tokens[1:].split(24), strict=True)
    with torch.no_grad():
        total = sum(
            cross_entropy(pipeline.model(inputs[None]).logits[0], labels, reduction="sum")
            for inputs, labels in windows
        )
    assert results["num_tokens"] == len(tokens) - 1 and results["num_tokens"] % 24
    assert results["loss"] == pytest.approx(float(total) / (len(tokens) - 1), rel=1e-5)
    assert results["perplexity"] == pytest.approx(math.exp(results["loss"]))
    assert results["loss"] < losses_of(tmp_path / "run")[0] < 6.2

    task = load_task(tmp_path / "run/model_final.pth", overrides=["MODEL.DEVICE", "cpu"])
    (theirs,) = pipeline("my card", do_sample=False, max_new_tokens=12)
    ours = task.complete("my card", temperature=0, max_tokens=12)
    assert theirs["generated_text"] == "my card" + ours
    longer = task.complete("my card", temperature=0, max_tokens=60)  # past the context
    assert longer.startswith(ours) and len(longer) >= 60


def test_pairs_have_the_loss_that_transformers_gives_their_responses(trainer, pairs, gpt2):
    results = trainer("finetune", gpt2, *pairs[0], "SOLVER.BASE_LR", 0).train()["pairs"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2)
    model, total, count = transformers.AutoModelForCausalLM.from_pretrained(gpt2), 0.0, 0
    for record in pairs[1]:
        prompt, response = (tokenizer(record[name])["input_ids"] for name in record)
        response += [tokenizer.eos_token_id]
        labels = torch.tensor([[-100] * len(prompt) + response])
        total += model(torch.tensor([prompt + response]), labels=labels).loss.item() * len(response)
        count += len(response)
    assert results["num_tokens"] == count
    assert results["loss"] == pytest.approx(total / count, rel=1e-5)


UNEVEN = ["SOLVER.IMS_PER_BATCH", 7, "SOLVER.MAX_ITER", 6, "LOG_PERIOD", 1]
UNEVEN += ["DATALOADER.SAMPLER", "shuffle"]


def test_accumulation_weighs_chunks_by_their_tokens(trainer, tmp_path):
    results = []
    for chunks in 1, 3:
        opts = ["SOLVER.ACCUMULATION_STEPS", chunks, "OUTPUT_DIR", tmp_path / str(chunks)]
        results.append(trainer("smoke", None, *UNEVEN, *opts).train()["spelt_numbers"])
    assert losses_of(tmp_path / "3") == pytest.approx(losses_of(tmp_path / "1"), rel=1e-5)
    assert results[1] == pytest.approx(results[0], rel=1e-5)


@pytest.mark.slow
def test_three_processes_train_and_score_like_one(config, tmp_path):
    cfg = config("smoke", None, *UNEVEN, "DATALOADER.SAMPLER", "grouped", "TEXT.SAMPLE.PERIOD", 3)
    alone = DefaultTrainer(cfg).train()["spelt_numbers"]
    results, _ = run_again(tmp_path, 3, "SOLVER.ACCUMULATION_STEPS", "2")
    assert losses_of(tmp_path / "again") == pytest.approx(losses_of(tmp_path / "run"), rel=1e-5)
    assert results["spelt_numbers"] == pytest.approx(alone, rel=1e-5)


@pytest.mark.slow
def test_toolkit_check():
    check_config("language/smoke")


def test_lora_saves_only_the_adapters_and_notices_another_base(trainer, book, gpt2, tmp_path):
    shutil.copytree(gpt2, base := tmp_path / "base")
    opts = [*book[0], "SOLVER.CHECKPOINT_PERIOD", 2, "LORA.TARGETS", "c_attn"]
    trainer("lora", base, *opts).train()
    files = sorted((tmp_path / "run").glob("*.pth"))
    assert {"model_0000001.pth", "model_final.pth"} <= {file.name for file in files}
    for file in files:
        names = read_checkpoint(file)["model"]
        assert len(names) == 4 and all("c_attn.lora_" in name for name in names)

    model = transformers.AutoModelForCausalLM.from_pretrained(gpt2)
    model.transformer.ln_f.bias.data += 1
    model.save_pretrained(base)
    with pytest.raises(UserError, match="trained on other weights"):
        load_task(tmp_path / "run/model_final.pth")


def test_samples_reach_tensorboard_the_terminal_and_files(trainer, tmp_path, capsys, monkeypatch):
    opts = ["SOLVER.MAX_ITER", 300, "SOLVER.IMS_PER_BATCH", 16, "TEXT.SAMPLE.PERIOD", "50%"]
    trainer("smoke", None, *opts, "TENSORBOARD.ENABLED", True).train()
    logged = EventAccumulator(str(tmp_path / "run/running")).Reload()
    events = logged.Tensors("samples/1/text_summary")
    assert [event.step for event in events] == [149, 299]
    assert events[0].tensor_proto.string_val[0].split(b"=")[0].strip().isdigit()

    def run(command, *words, status=0):
        capsys.readouterr()
        assert main([command, str(tmp_path / "run/model_final.pth"), *words]) == status
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    assert run("sample", "--prompt", "7=", "--temperature", "0").out == "7=seven\n"
    assert run("predict", "3=", "-o", "-").out == "prompt,continuation\n3=,three\n"
    assert not (tmp_path / "samples").exists()
    wild = ["--prompt", "123=", "--temperature", "3", "--count", "2"]
    assert (
        run("sample", *wild, "-o", "a") == run("sample", *wild) != run("sample", *wild, "--seed=1")
    )
    assert len({file.read_bytes() for file in (tmp_path / "a").iterdir()}) == 2
    assert "--guidance does not apply" in run("sample", "--guidance", "2", status=2).err


@pytest.mark.parametrize(
    ("drawing", "shares"),
    [
        ((1.0, 0), [0.2, 0.5, 0.3]),
        ((0.5, 0), [4 / 38, 25 / 38, 9 / 38]),
        ((1.0, 2), [0, 5 / 8, 3 / 8]),
        ((1.0, 0, 0.6), [0, 5 / 8, 3 / 8]),
    ],
)
def test_tokens_are_drawn_in_proportion(drawing, shares):
    torch.manual_seed(0)
    logits = torch.tensor([0.2, 0.5, 0.3]).log()
    generator = Generator(None, [], 1, 1, *drawing)
    drawn = torch.tensor([generator.draw(logits) for _ in range(1500)])
    assert (drawn.bincount(minlength=3) / 1500).tolist() == pytest.approx(shares, abs=0.04)


def test_evaluation_follows_a_changed_length(config, trainer, book):
    trained = trainer("smoke", None, *book[0]).train()["book"]
    shorter = DefaultTrainer.test(config("smoke", None, *book[0], "TEXT.MAX_LENGTH", 8))["book"]
    assert shorter["num_samples"] == math.ceil(trained["num_tokens"] / 8)
    with pytest.raises(UserError, match="at most 32 tokens"):
        DefaultTrainer.test(config("smoke", None, *book[0], "TEXT.MAX_LENGTH", 33))


def test_an_encoder_is_refused(trainer, book, bert, tmp_path):
    with pytest.raises(UserError, match="lacks 6 tensors"):
        trainer("finetune", bert, *book[0])
    bert = shutil.copytree(bert, tmp_path / "with_head")
    transformers.BertForMaskedLM.from_pretrained(bert).save_pretrained(bert)
    with pytest.raises(UserError, match="is not causal"):
        trainer("finetune", bert, *book[0])


def test_fine_tuning_keeps_the_characters_of_its_checkpoint(trainer, write, tmp_path):
    opts = ["TEXT.TOKENIZER", "characters", "TEXT.MAX_LENGTH", 8, "MODEL.ARGS.width", 8]
    trainer("pretrain", None, *opts, "DATASETS.TRAIN", write("a.txt", "abc" * 30)).train()
    opts += ["MODEL.WEIGHTS", tmp_path / "run/model_final.pth", "OUTPUT_DIR", tmp_path / "next"]
    tuned = trainer("pretrain", None, *opts, "DATASETS.TRAIN", write("b.txt", "cb" * 30))
    assert tuned.train_dataset[0]["input_ids"][:2].tolist() == [2, 1]


def test_the_gpt_has_the_size_of_nanogpts():
    model = GPT(vocab_size=65, context=64)
    assert sum(parameter.numel() for parameter in model.parameters()) == 804_096
    assert model.blocks[0].down.weight.std().item() == pytest.approx(0.02 / 8**0.5, rel=0.03)


@pytest.mark.parametrize(
    ("keys", "held"),
    [
        (["DATASETS.VAL_FRACTION", 0.2], [16, 17, 18, 19]),
        (["DATASETS.FOLDS", 4, "DATASETS.FOLD", 1], [5, 6, 7, 8, 9]),
    ],
)
def test_packed_text_holds_out_one_block(trainer, write, keys, held):
    path = write("a.txt", "".join(chr(65 + window) * 8 for window in range(20)) + ".")
    built = trainer("smoke", None, "DATASETS.TRAIN", path, "TEXT.MAX_LENGTH", 8, *keys)
    kept = [built.train_dataset[i]["input_ids"][0] - 65 for i in range(len(built.train_dataset))]
    assert kept == [window for window in range(20) if window not in held]
    assert built.train()["held_out"]["num_tokens"] == 8 * len(held)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["finetune", "lora"])
def test_a_sharded_model_trains_like_a_whole_one(config, book, gpt2, tmp_path, recipe):
    settings = transformers.AutoConfig.from_pretrained(gpt2, n_embd=128)  # enough to be deferred
    shutil.copytree(gpt2, tmp_path / "base")
    transformers.GPT2LMHeadModel(settings).save_pretrained(tmp_path / "base")
    opts = [*book[0], "MODEL.ARGS.dropout", 0, "TEXT.SAMPLE.PERIOD", 4, "TEXT.SAMPLE.MAX_TOKENS", 3]
    alone = DefaultTrainer(config(recipe, tmp_path / "base", *opts)).train()["book"]
    results, output = run_again(tmp_path, 2, "DISTRIBUTED.FSDP", "true")
    assert results["book"] == pytest.approx(alone, rel=1e-4)
    assert recipe == "lora" or "The model was built on the meta device" in output
    assert load_task(tmp_path / "again/model_final.pth").complete("my", max_tokens=2)


@pytest.mark.parametrize("heeds_padding", [True, False])
def test_a_batch_of_prompts_is_continued_as_each_would_be_alone(gpt2, heeds_padding):
    model, sizes = transformers.GPT2LMHeadModel.from_pretrained(gpt2), []
    generate = model.generate

    def watched(input_ids, attention_mask, **options):
        sizes.append(len(input_ids))
        mask = attention_mask if heeds_padding else torch.ones_like(input_ids)
        return generate(input_ids=input_ids, attention_mask=mask, **options)

    prompts = [[5], [9, 8, 7, 6, 5, 4], [3, 2, 1], list(range(1, 30))]
    greedy = Generator(model, [], 32, 8, 0, 0)
    greedy.ends = [greedy.continue_all(prompts[1:2])[0][3]]
    alone = [greedy.continue_all([prompt])[0] for prompt in prompts]
    model.generate = watched
    assert greedy.continue_all(prompts) == alone
    assert sizes[0] == 3 and len(alone[1]) <= 3 and max(map(len, alone)) == 8
    # The check, and the prompt that outgrows the context, are the only other calls.
    assert (len(sizes) <= 4) is heeds_padding
