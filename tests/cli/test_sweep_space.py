"""What a sweep tries: values on the command line, sweep files, draws, names and slots."""

import statistics

import pytest

from toolkit.cli.study.names import trial_name
from toolkit.cli.study.pool import divide_machine
from toolkit.cli.study.space import Distribution, Space, parse_axis
from toolkit.cli.study.sweep_file import load_sweep
from toolkit.cli.study.trials import build_trials
from toolkit.config.recipes import all_recipes
from toolkit.config.yaml_text import Plain
from toolkit.utils import UserError


@pytest.fixture
def trials_of(tmp_path, toy_file, monkeypatch):
    """The configs of a sweep file with `text` in it, by the names of their folders."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / "base.yaml").write_text(f"_BASE_: {toy_file}\n")

    def build(text, *words, **saving):
        path = tmp_path / "files" / "mine.sweep.yaml"
        path.write_text(f"CONFIG: base.yaml\n{text}", **saving)
        sweep = load_sweep(str(path))
        sweep.override(words)
        return {t.folder.name: t.cfg for t in build_trials(sweep)}

    return build


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0.1,1e-2", ["0.1", "1e-2"]),
        ("a, b", ["a", "b"]),
        ("[1,2]", [["1", "2"]]),
        ("[1,2],(3,4),[]", [["1", "2"], ["3", "4"], []]),
        ("{NAME: a, ARGS: {b: 1}},c", [{"NAME": "a", "ARGS": {"b": "1"}}, "c"]),
        ("'a,b',\"c]\",d", ["a,b", "c]", "d"]),
        ("bob's,ann's", ["bob's", "ann's"]),
        ("", [""]),
    ],
)
def test_commas_separate_values_outside_brackets_and_quotes(text, values):
    assert parse_axis(text, "KEY") == values


def test_draws_follow_their_distributions():
    axes = {"A": "loguniform(1e-4, 1)", "B": "uniform(0.99,0.9999)", "C": "randint(-1,2)"}
    draws = Space({k: parse_axis(v, k) for k, v in axes.items()}, draws=2000).settings()
    a, b, c = ([draw[key] for draw in draws] for key in axes)
    assert sum(value < 1e-3 for value in a) / 2000 == pytest.approx(0.25, abs=0.03)
    assert statistics.mean(b) == pytest.approx(0.99495, abs=2e-4)
    assert 0.99 <= min(b) < max(b) <= 0.9999 and len(set(b)) > 500
    assert set(c) == {-1, 0, 1, 2}
    assert abs(statistics.correlation(b, c)) < 0.07


def test_more_draws_keep_the_first_ones_and_repeat_each_for_every_seed():
    grid = {"SEED": [0, 1], "A": Distribution("uniform", 0, 1), "B": ["x", "y"]}
    few, more = Space(grid, draws=3).settings(), Space(grid, draws=5).settings()
    assert more[:6] == few and len(more) == 10
    assert few[1] == few[0] | {"SEED": 1}
    assert Space(grid, draws=3, draw_seed=1).settings() != few


def test_draws_from_a_grid_do_not_repeat():
    drawn = Space({"A": [1, 2], "B": [3, 4]}, draws=9).settings()
    assert sorted((draw["A"], draw["B"]) for draw in drawn) == [(1, 3), (1, 4), (2, 3), (2, 4)]


@pytest.mark.parametrize("saving", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
def test_cases_tie_values_and_are_crossed_with_the_grid(trials_of, tmp_path, saving):
    text = """\
set: {SOLVER.MAX_EPOCHS: 2, SOLVER.BASE_LR: 0.5}
CASES:
  - {SOLVER.OPTIMIZER: sgd}
  - {SOLVER.OPTIMIZER: adam, SOLVER.BASE_LR: 1e-3}
GRID:
  MODEL: {ARGS: {width: [4, 8]}}
"""
    trials = trials_of(text, **saving)
    assert {n: (c.SOLVER.BASE_LR, c.MODEL.ARGS.width) for n, c in trials.items()} == {
        "optimizer=sgd,width=4": (0.5, 4),
        "optimizer=sgd,width=8": (0.5, 8),
        "base_lr=0.001,optimizer=adam,width=4": (0.001, 4),
        "base_lr=0.001,optimizer=adam,width=8": (0.001, 8),
    }
    cfg = trials["optimizer=sgd,width=4"]
    assert (cfg.SOLVER.MAX_EPOCHS, cfg.SOLVER.OPTIMIZER.NAME) == (2, "sgd")
    assert f"{tmp_path}/output/mine/optimizer=sgd,width=4" == cfg.OUTPUT_DIR


def test_the_command_line_goes_over_the_file(trials_of, tmp_path):
    text = "SET: {LOG_PERIOD: 1}\nGRID: {SEED: [0, 1, 2]}"
    trials = trials_of(text, "seed=1", "log_period", "5", "OUTPUT_DIR", "a,b", "EMA.DECAY", ".5,.9")
    assert list(trials) == ["decay=0.5,seed=1", "decay=0.9,seed=1"]
    assert {cfg.LOG_PERIOD for cfg in trials.values()} == {5}
    assert f"{tmp_path}/a,b/decay=0.5,seed=1" == trials["decay=0.5,seed=1"].OUTPUT_DIR


def test_a_plugin_is_found_beside_the_file_and_quoted_arguments_stay_text(trials_of, tmp_path):
    (tmp_path / "files" / "sweep_note.py").write_text(
        "from toolkit.engine import HOOK_REGISTRY, HookBase\n"
        "@HOOK_REGISTRY.register()\n"
        "def sweep_note(text=None): return HookBase()\n"
    )
    text = "SET: {PLUGINS: sweep_note.py, HOOKS: sweep_note}\nGRID: {HOOKS.0.ARGS.text: ['1e3', 2]}"
    assert [cfg.HOOKS[0].ARGS.text for cfg in trials_of(text).values()] == ["1e3", 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("GIRD: {SEED: [0]}", "Did you mean GRID"),
        ("GRID: {SEED: []}", "SEED has no values"),
        ("GRID: [SEED]", "expected `key: value` lines"),
        ("GRID: {EMA.DECAY: [1], EMA: {DECAY: [0]}}", "given twice"),
        ("GRID:\n  SEED: 0,,1", "empty value"),
        ("GRID: {SOLVER.BASE_LR: [0.1, 1e-1]}", "base_lr=0.1 comes twice"),
        ("GRID: {SOLVER.BASE_LR: [0.1, fast]}", "Trial base_lr=fast: SOLVER.BASE_LR"),
        ("GRID: {SOLVER.OPTIMIZER: [sgd, addam]}", "Did you mean adam"),
        ("GRID: {OUTPUT_DIR: [a, b]}", "cannot vary"),
        ("GRID:\n  EMA.DECAY: uniform(0, 1)", "--draws N"),
        ("GRID:\n  EMA.DECAY: loguniform(0, 1)", "two positive numbers"),
        ("GRID:\n  EMA.DECAY: uniform(0 1)", "two finite numbers"),
        ("GRID:\n  EMA.DECAY: unifrom(0, 1)", "Did you mean uniform"),
        ("GRID: {SEED: [0, 1]}\nDRAWS: 3", "nothing to draw"),
        ("GRID: {SEED: [0]}\nCASES: [{seed: 1}]", "Keep one"),
        ("CASES: {SEED: 1}", "should be a list"),
        ("GRID: {" + ", ".join(f"K{i}: [0, 1]" for i in range(60)) + "}", "limit of 10,000"),
    ],
)
def test_a_bad_sweep_file_is_explained(trials_of, text, message):
    with pytest.raises(UserError, match=message):
        trials_of(text)


def test_names_are_safe_short_and_distinct():
    assert trial_name({"SEED": Plain("1"), "solver.base_lr": Plain("1e0")}) == "base_lr=1,seed=1"
    batches = {"SOLVER.IMS_PER_BATCH": 8, "TEST.IMS_PER_BATCH": 4, "EMA.ENABLED": True}
    assert trial_name(batches) == "ema.enabled=true,solver.ims_per_batch=8,test.ims_per_batch=4"
    values = ["../a", ".. a", "$(a)", "ü", "ö", "x" * 300, "x" * 301, [1, 2], [12]]
    names = [trial_name({"K": value}) for value in values]
    assert len(set(names)) == len(values)
    assert all(len(name) <= 120 and not set(name) & set("/ $([") for name in names)


@pytest.mark.parametrize("name", all_recipes(sweeps=True))
def test_every_shipped_sweep_is_found_by_name_and_valid(name, tmp_path):
    sweep = load_sweep(name)
    sweep.override(["OUTPUT_DIR", str(tmp_path)])
    assert len(build_trials(sweep)) > 1


def test_an_unknown_name_gets_a_hint():
    with pytest.raises(UserError, match="studies/optimizers"):
        load_sweep("studies/optimisers")


def test_the_machine_is_shared_out():
    def slots(gpus, processes=1, jobs=None, trials=99):
        found = divide_machine([0, 1, 2, 3], gpus, processes, jobs, trials)
        return [(slot.cores, "".join(slot.gpus)) for slot in found]

    assert slots("") == [([0], ""), ([1], ""), ([2], ""), ([3], "")]
    assert slots("", trials=2) == slots("", processes=2) == [([0, 1], ""), ([2, 3], "")]
    assert slots("abcde", processes=2) == [([0, 1], "ab"), ([2, 3], "cd")]
    assert slots("ab", jobs=4) == [([0], "a"), ([1], "b"), ([2], "a"), ([3], "b")]
    with pytest.raises(UserError, match="only 1 GPU"):
        slots("a", processes=2)
