"""Chat and preference data: the exact tokens, and the steps that TRL takes on them."""

import json
import logging
import re
import shutil

import pytest
import tokenizers
import torch
import transformers
from torch.nn.functional import cross_entropy

from toolkit.checkpoint import read_checkpoint
from toolkit.cli import main
from toolkit.engine import DefaultTrainer, load_task
from toolkit.testing import check_config
from toolkit.utils import UserError
from toolkit_language.models import head

MARKERS = ["<s>", "</s>", "<|head|>", "<|/head|>", "<|eot|>", "[INST]", "[/INST]"]
ASKS = "{% if add_generation_prompt %}<|head|>assistant\n{% endif %}"
TEMPLATES = {
    # It trims the messages, and prints the date.
    "llama": "{{ bos_token }}{{ strftime_now('%d %b %Y') }}{% for m in messages %}"
    "<|head|>{{ m.role }}<|/head|>\n\n{{ m.content | trim }}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant<|/head|>\n\n{% endif %}",
    # It has a default system message, and a line break after the end token.
    "qwen": "{% if messages[0].role != 'system' %}<|head|>system\nhelp<|eot|>\n{% endif %}"
    "{% for m in messages %}<|head|>{{ m.role }}\n{{ m.content }}<|eot|>\n{% endfor %}" + ASKS,
    # It renames the assistant, and has no system role.
    "gemma": "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}"
    "{{ raise_exception('System role not supported') }}{% endif %}"
    "<|head|>{{ 'model' if m.role == 'assistant' else m.role }}\n{{ m.content | trim }}<|eot|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|head|>model\n{% endif %}",
    # It has no generation prompt, and moves the system message to the last question.
    "mistral": "{{ bos_token }}{% set last = messages | selectattr('role', 'eq', 'user') | list %}"
    "{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{% if m == last[-1] and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
    "{{ m.content }}[/INST]{% elif m.role == 'assistant' %} {{ m.content }}</s>{% endif %}"
    "{% endfor %}",
}
# The same text as `qwen`, with the marks that TRL needs.
MARKED = (
    "{% if messages[0].role != 'system' %}<|head|>system\nhelp<|eot|>\n{% endif %}"
    "{% for m in messages %}<|head|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|eot|>{% endgeneration %}{% else %}{{ m.content }}<|eot|>"
    "{% endif %}{{ '\n' }}{% endfor %}" + ASKS
)


def talk(*texts, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A base model with untied embeddings, whose tokenizer marks spaces as SentencePiece does."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    learner = tokenizers.trainers.BpeTrainer(
        vocab_size=160,
        special_tokens=["<unk>", *MARKERS],
        initial_alphabet=[*map(chr, range(33, 127)), "\n"],
        show_progress=False,
    )
    backend.train_from_iterator(["Answer: blue red my card is here user assistant"] * 9, learner)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    folder = tmp_path_factory.mktemp("llama")
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    names = ["input_ids", "attention_mask"]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=names, **special
    ).save_pretrained(folder)
    settings = transformers.LlamaConfig(
        vocab_size=backend.get_vocab_size(),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=256,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(settings).save_pretrained(folder)
    generation = {"eos_token_id": [2, 0], "do_sample": True, "temperature": 0.6, "top_p": 0.9}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


@pytest.fixture
def instruct(llama, tmp_path):
    """`instruct(template)`: the folder of a model whose tokenizer has that chat template."""

    def save(template):
        folder = shutil.copytree(llama, tmp_path / "instruct", dirs_exist_ok=True)
        # As in published templates, a line break after a tag is printed.
        template = re.sub(r"%}\n", "%}{{ '\\\\n' }}", TEMPLATES.get(template, template))
        (folder / "chat_template.jinja").write_text(template)
        return folder

    return save


@pytest.fixture
def shown(trainer, write):
    """`shown(recipe, model, records, KEY, VALUE, ...)`: each sample, as previewed."""

    def show(recipe, model, records, *opts):
        built = trainer(recipe, model, "DATASETS.TRAIN", write("a.jsonl", records * 4), *opts)
        dataset = built.train_dataset
        samples = [dataset[index] for index in range(len(dataset) // 4)]
        return built.task.draw_batch(dataset.collate(samples))

    return show


@pytest.mark.parametrize("style", TEMPLATES)
def test_the_tokens_are_the_templates_and_only_the_answers_are_scored(
    trainer, write, instruct, style
):
    # The first answer also occurs in the question, and in the name of a role.
    messages = talk("is my assistant blue", "assistant", "my card", "red here")
    data = write("a.jsonl", [{"messages": messages}] * 4)
    sample = trainer("chat", instruct(style), "DATASETS.TRAIN", data).train_dataset[0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(instruct(style))
    text = tokenizer.apply_chat_template(messages, tokenize=False).rstrip()
    text = re.sub(r"\d\d \w\w\w \d{4}", "26 Jul 2024", text)
    tokens = tokenizer(text, add_special_tokens=False)["input_ids"]
    assert sample["input_ids"].tolist()[: len(tokens) - 1] == tokens[:-1]
    labels = sample["labels"].tolist()
    assert all(label in (-100, token) for label, token in zip(labels, tokens[1:], strict=False))
    answers = (
        "assistant</s> red here</s>" if style == "mistral" else "assistant<|eot|>red here<|eot|>"
    )
    assert tokenizer.decode([label for label in labels if label != -100]) == answers


def test_a_turn_that_the_template_rewrites_later_is_scored_as_it_is_met(shown, instruct):
    records = [{"messages": talk("a", "b", "c", "d", system="S")}]
    assert shown("chat", instruct("mistral"), records) == [
        "<s>[INST] S a[/INST]⟦ b</s>⟧",
        "<s>[INST] a[/INST] b</s>[INST] S c[/INST]⟦ d</s>⟧",
    ]


def test_every_form_of_a_conversation_gives_the_same_sample(shown, instruct, tmp_path):
    messages = talk("my card\n\nred", "blue", system="S")
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    parts = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]
    forms = [
        {"messages": messages},
        {"Messages": json.dumps(messages), "id": 3},
        {"messages": parts},
        {"messages": [*messages, {"role": "user", "content": "thanks"}]},
        {"conversations": [{"from": names[m["role"]], "value": m["content"]} for m in messages]},
        {"prompt": messages[:2], "completion": messages[2:]},
        {"system": "S", "instruction": "my card", "input": "red", "output": "blue"},
    ]
    expected = "<|head|>system\nS<|eot|>\n<|head|>user\nmy card\n\nred<|eot|>\n"
    expected += "<|head|>assistant\n⟦blue<|eot|>⟧"
    for number, record in enumerate(forms):
        folder = "OUTPUT_DIR", tmp_path / str(number)
        assert shown("chat", instruct("qwen"), [record], *folder) == [expected]


def test_answers_in_a_prompt_or_without_weight_are_not_scored(shown, instruct, tmp_path):
    messages = talk("a", "b", "c", "d")
    expected = ["<s>[INST] a[/INST] b</s>[INST] c[/INST]⟦ d</s>⟧"]
    split = {"prompt": messages[:3], "completion": messages[3:]}
    assert shown("chat", instruct("mistral"), [split], "OUTPUT_DIR", tmp_path / "a") == expected
    messages[1]["weight"] = 0
    assert shown("chat", instruct("mistral"), [{"messages": messages}]) == expected


EACH = "{% for m in messages %}<|head|>{{ m.role }}\n"


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (None, talk("a", "b"), "no chat template.*TEXT.CHAT_TEMPLATE"),
        ("gemma", talk("a", "b", system="S"), "line 1: .*System role not supported"),
        ("qwen", talk("a"), "line 1: No turn of the assistant"),
        ("qwen", [{"role": "narrator", "content": "a"}], "line 1: the role 'narrator'"),
        ("qwen", [{"role": "user"}], "line 1: .*has no text"),
        (EACH + "{{ m.content }}<|eot|>{% endfor %}", talk("a", "b"), "ignores add_generation"),
        (EACH + "{{ m.content }}\n{% endfor %}" + ASKS, talk("a", "b"), "no special token"),
        (
            EACH + "{{ m.content }}<|eot|>{% endfor %}" + ASKS.replace("\n", "\nthink:"),
            talk("a", "b"),
            "that turn cannot be found",
        ),
        (
            EACH + "{{ m.content.split('!')[-1] }}<|eot|>{% endfor %}" + ASKS,
            talk("a", "hm! b"),
            "leaves out or changes 'hm! b'",
        ),
    ],
)
def test_what_cannot_be_scored_rightly_is_refused(
    shown, instruct, llama, template, messages, message
):
    with pytest.raises(UserError, match=message):
        shown("chat", instruct(template) if template else llama, [{"messages": messages}])


def test_a_prompt_and_its_response_are_tokenized_as_one_text(shown, llama):
    records = [
        {"instruction": "Answer: ", "input": "", "output": "blue"},
        {"instruction": "my", "input": "card=", "output": "red"},
        {"instruction": "<s>[INST] my[/INST]", "output": " red</s>"},
    ]
    assert shown("finetune", llama, records) == [
        "<s> Answer:⟦ blue</s>⟧",
        "<s> my\n\ncard=⟦red</s>⟧",
        "<s>[INST] my[/INST]⟦ red</s>⟧",
    ]


def test_templated_documents_get_no_second_start_or_end(shown, llama):
    records = [{"text": "<s>my card</s>"}, {"text": "red"}]
    (text, *_) = shown("finetune", llama, records * 4, "TEXT.MAX_LENGTH", 10)
    assert re.sub("[⟦⟧]", "", text).startswith("<s>my card</s><s> red</s><s>")


def test_the_log_and_preview_show_the_scored_tokens(
    config, write, instruct, tmp_path, capsys, caplog
):
    data = write("a.jsonl", [{"messages": talk("my card", "blue")}] * 4)
    with caplog.at_level(logging.INFO):
        DefaultTrainer(config("chat", instruct("mistral"), "DATASETS.TRAIN", data)).train()
    assert "<s>[INST] my card[/INST]⟦ blue</s>⟧" in caplog.text
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    capsys.readouterr()
    assert main(["preview", "--config-file", str(tmp_path / "run/config.yaml")]) == 0
    assert "<s>[INST] my card[/INST]⟦ blue</s>⟧\n" in capsys.readouterr().out


@pytest.mark.parametrize(("model", "rank"), [("llama", 0), ("llama", 8), ("gpt2", 8)])
def test_a_base_model_learns_a_template_and_new_tokens(
    trainer, write, tmp_path, capsys, request, model, rank
):
    pairs = {"my": "<colour>", "card": "<shape>"}
    data = write("a.jsonl", [{"prompt": p, "response": r} for p, r in pairs.items()] * 4)
    opts = [
        "TEXT.CHAT_TEMPLATE",
        "chatml",
        "TEXT.ADDED_TOKENS",
        list(pairs.values()),
        "LORA.RANK",
        rank,
    ]
    opts += ["SOLVER.MAX_ITER", 120, "SOLVER.BASE_LR", 0.01, "MODEL.ARGS.dropout", 0]
    trainer("chat", request.getfixturevalue(model), "DATASETS.TRAIN", data, *opts).train()
    checkpoint = str(tmp_path / "run/model_final.pth")
    conversation = write("b.jsonl", [{"messages": talk(text, "ignored")} for text in pairs])
    capsys.readouterr()
    assert main(["predict", checkpoint, "card", conversation, "-o", "-"]) == 0
    assert (
        capsys.readouterr().out == "prompt,continuation\ncard,<shape>\nmy,<colour>\ncard,<shape>\n"
    )
    assert main(["sample", checkpoint, "--prompt", "my", "--temperature", "0"]) == 0
    assert capsys.readouterr().out == "my\n<colour>\n"

    folder = tmp_path / "exported"
    assert main(["export", checkpoint, "--format", "transformers", "--output", str(folder)]) == 0
    pipeline = transformers.pipeline("text-generation", str(folder), device="cpu")
    (answer,) = pipeline(talk("my"), do_sample=False, max_new_tokens=9)
    assert answer["generated_text"][-1]["content"] == "<colour>"
    if model == "llama":
        saved = transformers.GenerationConfig.from_pretrained(folder)
        end = pipeline.tokenizer.convert_tokens_to_ids("<|im_end|>")
        assert (saved.eos_token_id, saved.temperature, saved.top_p) == ([2, 0, end], 0.6, 0.9)
    assert not any(str(tmp_path.parent) in path.read_text() for path in folder.glob("*.json"))


def test_a_failed_export_leaves_nothing(trainer, write, llama, tmp_path, monkeypatch, capsys):
    trainer("finetune", llama, "DATASETS.TRAIN", write("a.txt", "my card " * 600)).train()
    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "save_pretrained", None)
    command = ["export", str(tmp_path / "run/model_final.pth"), "--format", "transformers"]
    assert main([*command, "--output", str(tmp_path / "out/model")]) == 1
    assert "Traceback" not in capsys.readouterr().err and not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt"])
def test_the_head_on_scored_tokens_gives_the_plain_loss_and_gradients(
    trainer, write, llama, rows, tmp_path, monkeypatch, kind
):
    monkeypatch.setattr(head, "MIN_VOCABULARY", 0)
    monkeypatch.setattr(head, "_LOGITS_AT_ONCE", 2000)
    monkeypatch.setattr(head, "_WORDS_AT_ONCE", 30)
    folder = shutil.copytree(llama, tmp_path / "model")
    if kind == "gemma2":  # It caps its logits after the head.
        sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 4, "vocab_size": 200}
        settings = transformers.Gemma2Config(
            num_hidden_layers=1, final_logit_softcapping=0.5, **sizes
        )
        transformers.Gemma2ForCausalLM(settings).save_pretrained(folder)
    records = [{"prompt": row["label"], "response": row["text"]} for row in rows(5, 0)]
    recipe = ("pretrain", None) if kind == "gpt" else ("finetune", folder)
    built = trainer(*recipe, "DATASETS.TRAIN", write("a.jsonl", records))
    task, batch = built.task, built.train_dataset.collate(list(built.train_dataset))
    built.train()  # The first step checks the shortcut, and turns it on.
    assert task.shortcuts()[0].is_on
    ours = task.eval().loss(batch)
    assert ("Summed" in str(ours.grad_fn.next_functions)) == (kind != "gemma2")
    plain = cross_entropy(task.inference(batch).flatten(0, 1), batch["labels"].flatten())
    torch.testing.assert_close(ours, plain)
    gradients = [torch.autograd.grad(3 * loss, list(task.parameters())) for loss in (ours, plain)]
    torch.testing.assert_close(*gradients)


def test_the_fused_gelu_is_proven_and_gives_the_logits_of_transformers(
    trainer, write, gpt2, rows, monkeypatch
):
    monkeypatch.setattr(head, "MIN_VOCABULARY", 0)
    records = [{"prompt": row["label"], "response": row["text"]} for row in rows(5, 0)]
    built = trainer("finetune", gpt2, "DATASETS.TRAIN", write("a.jsonl", records))
    built.train()
    assert built.loop.optimization.proof.verdicts[head.FusedGelu.name]
    plain, tokens = transformers.GPT2LMHeadModel.from_pretrained(gpt2), torch.arange(20)[None]
    plain.load_state_dict(built.model.state_dict())
    with torch.profiler.profile() as profile:
        logits = built.task.eval().logits(tokens)
    assert "aten::gelu" in {event.name for event in profile.events()}
    torch.testing.assert_close(logits, plain(tokens).logits)


# Against TRL

STEPS = ["SOLVER.MAX_ITER", 3, "LOG_PERIOD", 1, "DATALOADER.SAMPLER", "sequential"]
STEPS += ["SOLVER.BASE_LR", 0.003, "SOLVER.WARMUP", 0, "SOLVER.SCHEDULER", "constant"]
STEPS += ["SOLVER.WEIGHT_DECAY", 0]


def losses_of(folder):
    rows = map(json.loads, (folder / "metrics.json").read_text().splitlines())
    return [row["loss"] for row in rows if "loss" in row]


def train_with_trl(kind, folder, records, output, **settings):
    """Three steps on the same four records. Returns the losses and the model."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    arguments = getattr(trl, f"{kind}Config")(
        str(output),
        per_device_train_batch_size=4,
        max_steps=3,
        learning_rate=0.003,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        **settings,
    )
    theirs = getattr(trl, f"{kind}Trainer")(
        str(folder),
        args=arguments,
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
    )
    theirs.train()
    return [row["loss"] for row in theirs.state.log_history if "loss" in row], theirs.model


@pytest.fixture
def conversations(rows):
    texts = [row["text"] for row in rows(12, 0)]
    return [{"messages": talk(*texts[i : i + 2 + i % 2 * 2])} for i in range(4)]


@pytest.fixture
def preferences(rows):
    texts = [row["text"] for row in rows(12, 0)]
    names = "prompt", "chosen", "rejected"
    return [dict(zip(names, (f" {text}" for text in texts[i::4]), strict=True)) for i in range(4)]


@pytest.mark.parametrize("chunks", [1, 3])
def test_chat_takes_trls_steps(trainer, write, instruct, conversations, tmp_path, chunks):
    opts = ["DATASETS.TRAIN", write("a.jsonl", conversations), "SOLVER.ACCUMULATION_STEPS", chunks]
    ours = trainer("chat", instruct("qwen"), *STEPS, *opts)
    ours.train()
    losses, model = train_with_trl(
        "SFT", instruct(MARKED), conversations, tmp_path / "trl", assistant_only_loss=True
    )
    assert losses_of(tmp_path / "run") == pytest.approx(losses, abs=1e-4)
    torch.testing.assert_close(ours.model.state_dict(), model.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("chunks", "as_messages"), [(1, False), (3, True)])
def test_dpo_takes_trls_steps(trainer, write, instruct, preferences, tmp_path, chunks, as_messages):
    if as_messages:
        roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
        preferences = [
            {name: [{"role": roles[name], "content": text.strip()}] for name, text in each.items()}
            for each in preferences
        ]
    data, folder = write("a.jsonl", preferences), instruct("qwen")
    # Older versions of TRL give a plain prompt no start token.
    definition = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(definition | {"post_processor": None}))
    opts = ["DATASETS.TRAIN", data, "SOLVER.ACCUMULATION_STEPS", chunks]
    ours = trainer("dpo", folder, *STEPS, *opts)
    ours.train()
    losses, model = train_with_trl("DPO", folder, preferences, tmp_path / "trl")
    assert losses_of(tmp_path / "run") == pytest.approx(losses, abs=1e-4) and losses[2] < 0.6
    torch.testing.assert_close(ours.model.state_dict(), model.state_dict(), atol=1e-4, rtol=0)


def test_preferences_may_repeat_their_prompt(shown, instruct):
    record = {"prompt": "a", "chosen": talk("a", "b"), "rejected": talk("a", "c")}
    expected = ["<s>[INST] a[/INST]⟦ b</s>⟧", "<s>[INST] a[/INST]⟦ c</s>⟧"]
    assert shown("dpo", instruct("mistral"), [record]) == expected


@pytest.mark.parametrize("rank", [0, 4])
def test_the_reference_is_where_the_run_began_and_is_not_saved(
    config, trainer, write, llama, preferences, tmp_path, rank
):
    common = ["LORA.RANK", rank, "SOLVER.BASE_LR", 0.01]
    book = ["DATASETS.TRAIN", write("a.txt", "my card " * 600), "OUTPUT_DIR", tmp_path / "first"]
    trainer("finetune", llama, *common, *book).train()
    start = tmp_path / "first/model_final.pth"
    data = write("a.jsonl", preferences)
    opts = [*STEPS, *common, "MODEL.WEIGHTS", start, "DATASETS.TRAIN", data]
    opts += ["DATASETS.TEST", write("b.jsonl", [{**each, "prompt": "my"} for each in preferences])]
    built = trainer("dpo", llama, *opts)
    shared = set(built.task.reference.parameters()) & set(built.model.parameters())
    assert shared == {each for each in built.model.parameters() if not each.requires_grad}
    results = built.train()["b"]
    assert losses_of(tmp_path / "run")[0] == pytest.approx(0.6931, abs=1e-4)
    assert results["margin"] > 0.01 and results["num_samples"] == 4
    saved = read_checkpoint(tmp_path / "run/model_final.pth")
    assert saved["model"].keys() == read_checkpoint(start)["model"].keys() and not saved["task"]
    assert DefaultTrainer.test(config("dpo", llama, *opts))["b"] == pytest.approx(results)
    assert not hasattr(load_task(tmp_path / "run/model_final.pth"), "reference")


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "rank"), [("chat", 0), ("dpo", 0), ("dpo", 4)])
def test_toolkit_check(write, instruct, conversations, preferences, recipe, rank):
    records = conversations if recipe == "chat" else preferences
    opts = ["MODEL.NAME", f"hf/{instruct('qwen')}", "DATASETS.TRAIN", write("a.jsonl", records * 6)]
    check_config(f"language/{recipe}", [*opts, "LORA.RANK", str(rank)])
