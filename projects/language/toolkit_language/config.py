"""The `TEXT` and `LORA` keys."""

from toolkit.config import CfgNode


def add_config(cfg: CfgNode) -> None:
    for add in _text, _samples, _lora:
        add(cfg)


def _text(cfg: CfgNode) -> None:
    cfg.TEXT = CfgNode()
    define = cfg.TEXT.define
    for name, content in {
        "COLUMN": "texts",
        "LABEL_COLUMN": "labels",
        "PROMPT_COLUMN": "prompts",
        "RESPONSE_COLUMN": "responses",
    }.items():
        joined = "" if content == "labels" else " Several are joined by a blank line."
        define(name, (), f"The column of the {content}. Empty: found by its name.{joined}", str)
    define(
        "TOKENIZER",
        "auto",
        "`bytes`, `characters` or `hf/<hub name or folder>`. `auto` is that of `MODEL.WEIGHTS`, "
        "else that of an `hf/` model, else `bytes`.",
    )
    define(
        "MAX_LENGTH",
        "auto",
        "The most tokens that the model sees at once. `auto` is the model's limit, at most 512.",
        int,
        auto=True,
        minimum=4,
    )
    define(
        "CACHE_DIR",
        "",
        "Where tokens are kept. Empty: `tokens` in the toolkit's cache folder.",
        "path",
        may_change=True,
    )


def _samples(cfg: CfgNode) -> None:
    cfg.TEXT.SAMPLE = CfgNode()
    for name, default, doc, limits in (
        ("PERIOD", "25%", "How often to log samples. 0: never.", {"kind": "length"}),
        ("PROMPTS", (), "Empty: the openings of two training samples.", {"kind": str}),
        ("MAX_TOKENS", 64, "The most tokens to add to a prompt.", {"minimum": 1}),
        ("TEMPERATURE", 0.8, "0 takes the likeliest token.", {"minimum": 0}),
        ("TOP_K", 50, "Draw from this many of the likeliest tokens. 0: from all.", {"minimum": 0}),
    ):
        cfg.TEXT.SAMPLE.define(name, default, doc, may_change=True, situational=True, **limits)


def _lora(cfg: CfgNode) -> None:
    """These are not among `MODEL.ARGS`, which another `MODEL.NAME` would clear."""
    cfg.LORA = CfgNode()
    define = cfg.LORA.define
    define("RANK", 0, "Train only adapters of this rank, and a new head. 0: all.", minimum=0)
    define(
        "ALPHA",
        "auto",
        "Over `RANK`, the adapters' scale. `auto` is twice `RANK`.",
        float,
        auto=True,
        minimum=1e-9,
    )
    define("DROPOUT", 0.0, "On the adapters' inputs.", minimum=0, maximum=0.9)
    define("TARGETS", (), "The ends of the adapted layers' names. Empty: all linear layers.", str)
