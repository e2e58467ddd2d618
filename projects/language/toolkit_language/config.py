"""The `TEXT` and `LORA` keys."""

from functools import partial

from toolkit.config import CfgNode


def add_config(cfg: CfgNode) -> None:
    """Add the `TEXT` and `LORA` keys to `cfg`, in place."""
    cfg.TEXT = CfgNode()
    define = cfg.TEXT.define
    usual = "If empty, the usual names are tried."
    joined = f"{usual} Several are joined by a blank line."
    define("COLUMN", (), f"The column that holds the texts. {joined}", str)
    define("LABEL_COLUMN", (), f"The column that holds the labels. {usual}", str)
    define("PROMPT_COLUMN", (), f"The column that holds the prompts. {joined}", str)
    define("RESPONSE_COLUMN", (), f"The column that holds the responses. {joined}", str)
    define(
        "PAIR",
        True,
        "Give a classifier two text columns as the tokenizer's pair, and not as one joined text.",
        situational=True,
    )
    define(
        "CHAT",
        False,
        "Apply the chat template to plain prompts and responses too. Messages always get it.",
    )
    define(
        "CHAT_TEMPLATE",
        "",
        "A file with a Jinja template to use in place of the tokenizer's own, or `chatml`, which "
        "also adds its two tokens to the vocabulary.",
    )
    define(
        "ADDED_TOKENS",
        (),
        "Tokens to add to the vocabulary. Their embeddings train, under LoRA too.",
        str,
    )
    define(
        "TOKENIZER",
        "auto",
        "`bytes`, `characters` or `hf/<hub name or folder>`. `auto` uses the tokenizer stored in "
        "`MODEL.WEIGHTS` if there is one, then the tokenizer of an `hf/` model, then `bytes`.",
    )
    define(
        "MAX_LENGTH",
        "auto",
        "The most tokens that the model sees at once. `auto` is the model's limit, but at most "
        "512, or 2,048 with `CHAT`.",
        int,
        auto=True,
        minimum=4,
    )
    define(
        "CACHE_DIR",
        "",
        "The folder for tokenized text. If empty, `tokens` in the toolkit's cache folder is used.",
        "path",
        may_change=True,
    )

    cfg.TEXT.SAMPLE = CfgNode()
    define = partial(cfg.TEXT.SAMPLE.define, may_change=True, situational=True)
    define("PERIOD", "25%", "How often to log generated text. 0 turns this off.", "length")
    define(
        "PROMPTS",
        (),
        "The prompts to continue. If empty, the beginnings of two training samples are used.",
        str,
    )
    define("MAX_TOKENS", 64, "The most tokens to add to a prompt.", minimum=1)
    define(
        "TEMPERATURE",
        0.8,
        "The logits are divided by this before sampling. 0 always takes the likeliest token.",
        minimum=0,
    )
    define(
        "TOP_K",
        50,
        "Sample from only this many of the likeliest tokens. 0 samples from all of them.",
        minimum=0,
    )

    # These keys are not in `MODEL.ARGS`, which a new `MODEL.NAME` would clear.
    cfg.LORA = CfgNode()
    define = cfg.LORA.define
    define(
        "RANK",
        0,
        "Train only adapters of this rank, and any new head. 0 trains the whole model.",
        minimum=0,
    )
    define(
        "ALPHA",
        "auto",
        "The adapters' outputs are scaled by `ALPHA` / `RANK`. `auto` is twice `RANK`.",
        float,
        auto=True,
        minimum=1e-9,
    )
    define("DROPOUT", 0.0, "The dropout rate on the adapters' inputs.", minimum=0, maximum=0.9)
    define(
        "TARGETS",
        (),
        "The layers to adapt, by the ends of their names. If empty, all linear layers are adapted.",
        str,
    )
