import copy
import pickle
import random
import string
from pathlib import Path

import pytest

from toolkit.config import CfgNode, Timeline, get_cfg, load_config, yaml_text
from toolkit.config.section import changed_from_defaults, walk
from toolkit.utils import UserError, default_argument_parser


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text="", *opts, **others):
        for name, content in {"main": text, **others}.items():
            (tmp_path / f"{name}.yaml").write_text(content)
        return load_config("main.yaml", opts)

    return run


def lookup(cfg, path):
    for part in path.split("."):
        cfg = cfg[part]
    return cfg


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("SOLVER.BASE_LR", "1", 1.0),
        ("SOLVER.BASE_LR", "1e-3", 0.001),
        ("SOLVER.MAX_ITER", "1e3", 1000),
        ("SOLVER.MAX_ITER", "010", 10),
        ("SOLVER.MAX_ITER", "10_000", 10000),
        ("EMA.ENABLED", "true", True),
        ("EMA.ENABLED", "1", True),
        ("EMA.ENABLED", "No", False),
        ("WANDB.GROUP", "2024_01", "2024_01"),
        ("WANDB.GROUP", "1:30", "1:30"),
        ("WANDB.GROUP", "2024-01-05", "2024-01-05"),
        ("WANDB.GROUP", "no", "no"),
        ("SOLVER.WARMUP", "2EP", "2ep"),
        ("SOLVER.CHECKPOINT_PERIOD", "15min", "15min"),
        ("DATALOADER.NUM_WORKERS", "Auto", "auto"),
        ("SOLVER.FREEZE", "stem", ("stem",)),
        ("SOLVER.FREEZE", "[a, b]", ("a", "b")),
        ("INPUT.MEAN", "[1e-3, 1]", (0.001, 1.0)),
        ("MODEL.ARGS.eps", "-1e-3", -0.001),
        ("MODEL.ARGS.sizes", "[1e-3, '5', null]", (0.001, "5", None)),
    ],
)
def test_values_mean_what_they_look_like(load, key, text, expected):
    nested = text
    for part in reversed(key.split(".")):
        nested = f"{{{part}: {nested}}}"
    for cfg in (load(nested), load("", key, text), load("", f"{key.lower()}={text}")):
        assert repr(lookup(cfg, key)) == repr(expected)


def test_paths_become_absolute(load, tmp_path):
    assert str(tmp_path / "2024") == load("", "OUTPUT_DIR", "2024").OUTPUT_DIR
    assert str(tmp_path / "output" / "main") == load("# only a comment").OUTPUT_DIR
    assert load_config("CIFAR10/wrn").OUTPUT_DIR.endswith("output/cifar10/wrn")


def test_flags_may_follow_overrides():
    argv = ["A", "-1e-3", "--config-file", "c", "B=2", "--resume", "C", "3", "--num_shards", "2"]
    args = default_argument_parser().parse_args(argv)
    assert (args.opts, args.resume, args.num_machines) == (["A", "-1e-3", "B=2", "C", "3"], True, 2)


@pytest.mark.parametrize(
    ("text", "opts", "message"),
    [
        ("SOLVER: {BASE_RL: 1}", [], "main.yaml.*SOLVER.BASE_RL.*Did you mean BASE_LR"),
        ("", ["BASE_LR", "1"], "Did you mean SOLVER.BASE_LR"),
        ("", ["MODEL.depth", "8"], r"MODEL.ARGS.depth"),
        ("", ["SOLVER.WARMUP_ITERS", "5"], "has SOLVER.WARMUP"),
        ("MODEL: {META_ARCHITECTURE: x}", [], "has MODEL.NAME"),
        ("KNN: {K: 3}", [], "Add knn to PLUGINS"),
        ("SOLVER: {MAX_ITER: }", [], "MAX_ITER has no value"),
        ("SOLVER:", [], "SOLVER has no keys"),
        ("", ["SOLVER.BASE_LR", "-1"], "at least 0"),
        ("", ["SOLVER.BASE_LR", "nan"], "expected a number"),
        ("", ["SOLVER.BASE_LR", "0,1"], "expected a number"),
        ("", ["SOLVER.MAX_ITER", "1.5"], "whole number"),
        ("", ["SOLVER.MAX_ITER", "1e999999999"], "whole number"),
        ("", ["SOLVER.WARMUP", "5min"], "not a time"),
        ("", ["SOLVER.AMP.DTYPE", "half"], "one of auto, bfloat16"),
        ("", ["SEED"], "SEED has no value"),
        ("", ["SEED.X", "1"], "SEED is a value"),
        ("", ["SEED", "1", "2"], "stands where a config key should"),
        ("SOLVER: {MAX_ITER: 5, MAX_EPOCHS: 2}", [], "not both"),
        ("SEED: 1\nLOG_PERIOD: 2\nSEED: 3", [], "line 3: SEED is given twice"),
        ("SEED: 1\nseed: 3", [], "given twice"),
        ("SOLVER:\n\tBASE_LR: 1", [], "line 2.*tabs"),
        ("SEED:\xa01\nLOG_PERIOD: 2", [], "Line 1 has a non-breaking space"),
        ("- SEED", [], "not a config"),
        ("SEED: !!python/object/apply:os.getpid []", [], "tags are not allowed"),
        ("SEED: 1\n---\nSEED: 2", [], "one document"),
        ("_BASE_: absent.yaml", [], "main.yaml: There is no config file"),
        ("_BASE_: quickstrat", [], "Did you mean quickstart"),
        ("_BASE_: main.yaml", [], "cycle"),
        ("PLUGINS: [no_such_plugin]", [], "'no_such_plugin', which is not"),
        ("PLUGINS: [gone.py]", [], "gone.py, which does not exist"),
        ("HOOKS: [a]", ["HOOKS.b.x", "1"], "HOOKS has no entry b"),
        ("MODEL: {ARGS: {x: " + "[" * 5000 + "}}", [], "limit of 32 levels"),
        ("a: &a [x]\nb: &b [*b]", [], "names no anchor"),
        ("#" * 300_000, [], "limit of 256,000 bytes"),
        (
            "a0: &a0 [x, x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25)),
            [],
            "limit of 20,000 values",
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else None,
)
def test_mistakes_are_named(load, text, opts, message):
    with pytest.raises(UserError, match=message):
        load(text, *opts)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(load, tmp_path, encoding):
    text = "WANDB:\n  GROUP: größe\n\nSEED: 3\n"
    clean = load(text)
    (tmp_path / "main.YML").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert load_config("main.YML") == clean


def test_layers(load):
    cfg = load(
        "_BASE_: [left.yaml, right.yaml]\nMODEL: {ARGS: {b: 3}}\nSOLVER: {OPTIMIZER: adam}",
        root="SEED: 1\nMODEL: {NAME: m, ARGS: {a: 1, b: 1}}\n"
        "SOLVER: {MAX_EPOCHS: 7}\nHOOKS: [x, y]",
        left="_BASE_: root.yaml\nSEED: 2\nSOLVER: {OPTIMIZER: {ARGS: {momentum: 0.5}}}",
        right="_BASE_: root.yaml\nSOLVER: {MAX_ITER: 9}\nHOOKS: z",
    )
    assert cfg.SEED == 2 and cfg.MODEL.ARGS == {"a": 1, "b": 3}
    assert cfg.SOLVER.OPTIMIZER == {"NAME": "adam", "ARGS": {}}
    assert (cfg.SOLVER.MAX_EPOCHS, cfg.SOLVER.MAX_ITER) == (0, 9)
    assert [hook.NAME for hook in cfg.HOOKS] == ["z"]


def test_a_symlinked_config_keeps_its_base(load, tmp_path):
    load("_BASE_: base.yaml", base="SEED: 5")
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "link.yaml").symlink_to(tmp_path / "main.yaml")
    assert load_config("elsewhere/link.yaml").SEED == 5


def test_overrides_reach_arguments(load):
    text = "HOOKS: [a, {NAME: b, ARGS: {x: 1, y: 2}}]\nMODEL: {NAME: m, ARGS: {old: 1}}"
    opts = ["HOOKS.b.ARGS.x", "5", "hooks.0.z", "6", "MODEL.ARGS.new", "2", "MODEL.NAME", "n"]
    cfg = load(text, *opts, "DATASETS.TRAIN", '("p", "q")')
    assert [hook.ARGS for hook in cfg.HOOKS] == [{"z": 6}, {"x": 5, "y": 2}]
    assert cfg.MODEL.ARGS == {"new": 2}
    assert [spec.NAME for spec in cfg.DATASETS.TRAIN] == ["p", "q"]


def test_a_frozen_config_cannot_change(load):
    cfg = pickle.loads(pickle.dumps(load("HOOKS: [a]").clone()))
    for change in (
        lambda: setattr(cfg, "SEED", 1),
        lambda: cfg.SOLVER.__setitem__("BASE_LR", 1),
        lambda: cfg.merge_from_list(["HOOKS.a.x", "1"]),
    ):
        with pytest.raises(AttributeError, match="frozen"):
            change()


def test_assignment_in_python_is_checked():
    cfg = get_cfg()
    cfg.SOLVER.MAX_ITER, cfg.OUTPUT_DIR = 5, Path("/a")
    cfg.MINE = CfgNode({"RATE": 0.5})
    cfg.merge_from_list(["MINE.RATE", "2"])
    assert (cfg.SOLVER.MAX_EPOCHS, cfg.OUTPUT_DIR, repr(cfg.MINE.RATE)) == (0, "/a", "2.0")
    with pytest.raises(UserError, match="Did you mean BASE_LR"):
        cfg.SOLVER.BASE_RL = 1
    with pytest.raises(UserError, match="expected a number"):
        cfg.SOLVER.BASE_LR = "fast"


def random_text(rng):
    awkward = [
        "2024",
        "1e5",
        "None",
        "null",
        "~",
        "no",
        "010",
        "1:30",
        "",
        " a",
        "é\n#",
        ".inf",
        "<<",
    ]
    return rng.choice([*awkward, "".join(rng.choices(string.printable + "\x85\u2028", k=6))])


def random_argument(rng, depth=0):
    makers = [
        lambda: random_text(rng),
        lambda: rng.choice([None, True, False, rng.randint(-9, 10**12), float("inf")]),
        lambda: rng.gauss(0, 1) * 10.0 ** rng.randint(-20, 20),
        lambda: [random_argument(rng, depth + 1) for _ in range(rng.randint(0, 3))],
        lambda: {f"k{i}": random_argument(rng, depth + 1) for i in range(rng.randint(0, 2))},
        lambda: random_component(rng, depth + 1),
    ]
    return rng.choice(makers[: 6 if depth < 3 else 3])()


def random_component(rng, depth=0):
    arguments = {f"a{i}": random_argument(rng, depth) for i in range(rng.randint(0, 3))}
    return {"NAME": rng.choice(["x", "1e3", "true"]), "ARGS": arguments}


@pytest.mark.parametrize("seed", range(25))
def test_a_saved_config_reloads_to_itself(load, seed):
    rng, cfg = random.Random(seed), get_cfg()
    for _, section, name, key in list(walk(cfg)):
        make = {
            bool: lambda: rng.random() < 0.5,
            int: lambda: rng.randint(1, 999),
            float: lambda key=key: (key.minimum or 0) + rng.random() / 10 ** rng.randint(1, 9),
            str: lambda: random_text(rng),
            "length": lambda: rng.choice([3, "0.5ep", "10%"]),
            "factors": lambda: {"*.a": rng.random()},
            "component": lambda: random_component(rng),
        }.get(key.kind)
        if make and name != "PLUGINS" and not key.choices and rng.random() < 0.5:
            section[name] = [make() for _ in range(rng.randint(0, 2))] if key.many else make()
    cfg.OUTPUT_DIR = f"/runs/{random_text(rng)}"
    assert load(cfg.dump()).dump() == cfg.dump()
    assert load(yaml_text.dump(changed_from_defaults(cfg))) == cfg


def test_lengths():
    timeline = Timeline(max_iter=1000, steps_per_epoch=30)
    assert [timeline.steps(x) for x in (500, "2ep", "0.05ep", "10%", "0.7%")] == [
        500,
        60,
        2,
        100,
        7,
    ]
    assert Timeline(1000).period("1ep") == 100
    with pytest.raises(UserError, match=r"SOLVER.WARMUP is 2ep, but this run has no epochs"):
        Timeline(1000).steps("2ep", "SOLVER.WARMUP")


def test_a_node_takes_the_positional_arguments_of_yacs():
    assert CfgNode({"A": 1}, None, True).is_new_allowed()


def test_a_new_name_leaves_the_arguments_of_a_shallow_copy():
    cfg = get_cfg()
    cfg.MODEL.ARGS.width = 8
    copy.copy(cfg.MODEL).NAME = "another"
    assert cfg.MODEL.ARGS == {"width": 8}
