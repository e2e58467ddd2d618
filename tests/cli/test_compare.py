"""`toolkit compare`, on run folders with known numbers."""

import csv
import io
import json
import math
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from PIL import Image
from scipy import stats

from toolkit.cli import main
from toolkit.cli.launch_folder import freeze_config
from toolkit.cli.study.curves import along
from toolkit.cli.study.runs import read_run
from toolkit.config import get_cfg
from toolkit.runs import RunFolder
from toolkit.runs.curves import read_curves
from toolkit.utils.chart import mean_curve


@pytest.fixture
def make_run(tmp_path):
    def make(name, *overrides, accuracy=0.5, state="finished", steps=20, **status):
        folder, cfg = tmp_path / name, get_cfg()
        cfg.merge_from_list(["OUTPUT_DIR", folder, "SOLVER.MAX_EPOCHS", 2, *overrides])
        if state == "pending":
            return freeze_config(folder, cfg).parents[1]
        folder.mkdir(parents=True)
        (folder / "config.yaml").write_text(cfg.dump())
        (folder / "status.json").write_text(
            json.dumps({"state": state, "max_iter": steps} | status)
        )
        results = {"val": {"accuracy": accuracy, "loss": 2.0}, "test": {"accuracy": 0.25}}
        (folder / "results.json").write_text(json.dumps(results))
        rows = [
            {"iteration": steps // 2 - 1, "loss": 3.0, "val/accuracy": 0.1},
            {"iteration": steps - 1, "loss": 1.0, "val/accuracy": accuracy},
        ]
        (folder / "metrics.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return folder

    return make


@pytest.fixture
def study(make_run):
    for seed, accuracy in enumerate([0.7, 0.8, 0.9]):
        make_run(f"a/{seed}", "SEED", seed, "SOLVER.BASE_LR", 10, accuracy=accuracy)
    make_run("b/0", "SOLVER.BASE_LR", 2, accuracy=0.6)
    make_run("b/1", "SOLVER.BASE_LR", 2, "SEED", 1, state="failed", error="It broke.")


@pytest.fixture
def compare(tmp_path, capsys):
    def run(*words, status=0):
        assert main(["compare", str(tmp_path), *map(str, words)]) == status
        return capsys.readouterr()

    return run


def records(output):
    return list(csv.DictReader(io.StringIO(output.out)))


def test_the_table_has_what_differs_and_the_mean_over_seeds(study, compare):
    output = compare()
    header, _, *rows = (" ".join(line.split()) for line in output.out.splitlines())
    assert header == "BASE_LR status seeds val/accuracy test/accuracy"
    assert rows == [
        "2 1 finished, 1 failed 1 0.6000 0.2500",
        "10 finished 3 0.8000 ± 0.1000 0.2500 ± 0.0000",
    ]
    assert "b/1 failed: It broke." in output.err


def test_csv_has_full_keys_and_plain_numbers(study, compare):
    one, three = records(compare("--format", "csv"))
    assert (one["SOLVER.BASE_LR"], one["val/accuracy std"]) == ("2.0", "")
    found = [float(three[f"val/accuracy{part}"]) for part in ("", " std", " n")]
    assert found == pytest.approx([0.8, 0.1, 3], abs=1e-12)


def test_choosing_metrics_order_and_rows(study, compare):
    def column(name, *words):
        return [row[name] for row in records(compare("--format", "csv", *words))]

    assert column("seeds", "--sort", "accuracy") == ["3", "1"]
    assert column("SEED", "--each", "--sort", "accuracy", "--ascending") == list("00121")
    assert column("seeds", "--ignore", "solver") == ["4"]
    assert column("val/loss", "--metrics", "*") == ["2.0", "2.0"]
    assert "accuracy" not in compare("--metrics", "LOSS").out
    assert "Did you mean accuracy" in compare("--metrics", "acuracy", status=2).err
    assert "no run has the key" in compare("--ignore", "SOLVR", status=2).err
    assert column("val/loss n", "--ignore", "solver", "--metrics", "loss") == ["3"]  # seed 0 twice
    assert "share a row and the seed 0" in compare("--ignore", "SOLVER.BASE_LR").err


def test_running_means_that_a_process_holds_the_folder(make_run, compare):
    live = make_run("live", "SEED", 0, state="running")
    make_run("killed", "SEED", 1, state="running")
    make_run("waiting", "SEED", 2, state="pending")
    code = "import fcntl; f = open('.lock', 'w'); fcntl.lockf(f, fcntl.LOCK_EX); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-u", "-c", code], cwd=live, **pipes) as holder:
        holder.stdout.readline()
        rows = records(compare("--format", "csv"))
        holder.communicate(b"\n")
    assert rows == [{"status": "1 running, 1 stopped, 1 pending", "seeds": "0"}]


def test_a_seed_that_diverged_or_lacks_a_metric_is_not_hidden(make_run, compare):
    make_run("a", accuracy=None)
    (make_run("b", "SEED", 1) / "results.json").write_text('{"val": {"accuracy": 0.9}}')
    assert compare().out.split()[-5:] == ["finished", "2", "nan", "0.2500", "(n=1)"]


def test_components_are_compared_by_name_and_argument(make_run, compare):
    make_run("a", "SOLVER.OPTIMIZER", "sgd")
    make_run("b", "SOLVER.OPTIMIZER", "SGD", "SEED", 1)
    make_run("c", "SOLVER.OPTIMIZER", "{NAME: adam, ARGS: {betas: [0.5, 0.9]}}")
    rows = [list(row.values())[:4] for row in records(compare("--format", "csv"))]
    assert rows == [["adam", "[0.5, 0.9]", "finished", "1"], ["sgd", "", "finished", "2"]]


@pytest.mark.parametrize(
    ("style", "text", "shown"),
    [
        ("csv", "=cmd()", "\n'=cmd(),"),
        ("markdown", "<b>|*x*_ a_b", r"| \<b\>\|\*x\*\_ a_b "),
        ("latex", r"\input{a}&5%_", r"\textbackslash{}input\{a\}\&5\%\_"),
        ("text", "a\nb\x1b[2J", r"a\nb\x1b[2J"),
    ],
)
def test_users_text_stays_text(make_run, compare, style, text, shown):
    make_run("a")
    make_run("b", "WANDB.GROUP", text)
    assert shown in compare("--format", style).out


def test_latex_and_markdown_tables(study, compare):
    latex = compare("--format", "latex").out
    assert latex.startswith(r"\begin{tabular}") and r"0.8000 $\pm$ 0.1000" in latex
    assert [line.count("|") for line in compare("--format", "markdown").out.splitlines()] == [6] * 4


def test_damaged_repeated_and_looping_folders(study, make_run, compare, tmp_path):
    (make_run("damaged") / "config.yaml").write_text("SOLVER: [")
    make_run("a/0/eval")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    output = compare(tmp_path / "a", "--format", "csv")
    assert [row["seeds"] for row in records(output)] == ["1", "3"]
    assert "damaged/config.yaml is not a run's config" in output.err


def test_no_runs(compare, tmp_path):
    assert "There are no runs" in compare(status=2).err
    assert "is not a folder" in compare(tmp_path / "absent", status=2).err


def test_a_real_run(train, compare, capsys):
    results = json.loads((train() / "results.json").read_text())
    capsys.readouterr()
    (row,) = records(compare("--format", "csv"))
    assert float(row["toy_points_test/accuracy"]) == results["toy_points_test"]["accuracy"]


def test_curves_are_means_over_seeds_on_a_shared_axis(make_run):
    folders = [make_run("a", accuracy=0.4), make_run("b", accuracy=0.8)]
    run, curves = read_run(folders[0]), [read_curves(folder, bool) for folder in folders]
    first, last = mean_curve([along("epoch", run, each["val/accuracy"]) for each in curves])
    assert (*first, *last) == pytest.approx((1, 0.1, 0, 2, 0.6, 0.08**0.5))
    assert along("step", run, curves[0]["loss"]) == {10: 3, 20: 1}
    assert along("samples", run, curves[0]["loss"]) == {1280: 3, 2560: 1}


def test_the_plot_has_a_line_for_each_row_and_needs_no_torch(study, make_run, tmp_path):
    make_run("c", "WANDB.GROUP", r"$\bad{$", accuracy=None)
    code = "import sys; from toolkit.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, "compare", tmp_path, "--plot", tmp_path / "curves.png"]
    subprocess.run(command, check=True)
    with Image.open(tmp_path / "curves.png") as picture:
        colours = {colour for _, colour in picture.convert("RGB").getcolors(1 << 24)}
    blue, orange, green, red = (31, 119, 180), (255, 127, 14), (44, 160, 44), (214, 39, 40)
    assert colours & {blue, orange, green, red} == {blue, orange, green}


def test_plot_mistakes(study, compare, tmp_path):
    assert ".png" in compare("--plot", tmp_path / "a.txt", status=2).err
    assert "No run has" in compare("--plot", tmp_path / "a.png", "--curves", "x", status=2).err


def test_a_long_history_is_thinned_to_the_means_of_spans(make_run):
    folders = [make_run(name, steps=10_000) for name in "ab"]
    for offset, folder in enumerate(folders):
        rows = [{"iteration": step, "loss": step + offset, "lr": 1} for step in range(10_000)]
        rows[6]["val/accuracy"], rows[-1]["loss"] = 0.25, None
        (folder / "metrics.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    curves = [read_curves(folder, lambda name: name != "lr") for folder in folders]
    assert curves[0]["lr"] == {} and curves[0]["val/accuracy"] == {7: 0.25}
    assert math.isnan(curves[0]["loss"][9998])
    means = [point[:2] for point in mean_curve([each["loss"] for each in curves])]
    assert means == [(x, x - 0.5) for x in range(3, 9995, 5)]


def test_folds_share_a_row_with_their_mean_and_spread(make_run, tmp_path, capsys):
    for fold, accuracy in enumerate([0.5, 0.6, 0.7]):
        make_run(f"fold{fold}", "DATASETS.FOLDS", 3, "DATASETS.FOLD", fold, accuracy=accuracy)
    assert main(["compare", str(tmp_path)]) == 0
    printed = capsys.readouterr()
    assert "0.6000 ± 0.1000" in printed.out and not printed.err


def test_the_plot_as_svg_and_pdf(study, compare, tmp_path):
    compare("--plot", tmp_path / "a.pdf")
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")
    compare("--plot", tmp_path / "a.svg", "--curves", "loss")
    parts = list(ElementTree.parse(tmp_path / "a.svg").getroot())
    line = next(part for part in parts if part.get("stroke") == "#1f77b4")
    ends = [tuple(map(float, point.split(","))) for point in line.get("points").split()]
    ticks = {(part.get("text-anchor"), part.text): part for part in parts if part.text}
    for (x, y), epoch, loss in zip(ends, "12", "31", strict=True):
        assert x == float(ticks["middle", epoch].get("x"))
        assert y + 4 == float(ticks["end", loss].get("y"))


def finish(folder, results, **facts):
    (folder / "model_best.pth").touch()
    RunFolder(folder).write_results(results, {"weights": "model_best.pth", "iteration": 9, **facts})


def test_sorting_puts_the_best_first_by_the_direction_that_the_runs_knew(make_run, compare):
    for rate in 1, 2, 3:
        scores = {"val": dict.fromkeys(["mse", "gain_error", "odd"], rate)}
        finish(
            make_run(f"{rate}", "SOLVER.BASE_LR", rate),
            scores,
            lower_is_better={"gain_error": False},
        )

    def first(*words):
        return records(compare("--format", "csv", "--sort", *words))[0]["SOLVER.BASE_LR"]

    assert [first("mse"), first("gain_error"), first("mse", "--descending")] == [
        "1.0",
        "3.0",
        "3.0",
    ]
    assert "--ascending or --descending" in compare("--sort", "odd", status=2).err


def test_the_best_run_is_chosen_by_validation_among_the_best_row(make_run, compare, tmp_path):
    for name, val, test in ("10", 0.1, 0.1), ("11", 0.9, 0.1), ("20", 0.4, 0.9), ("21", 0.3, 0.9):
        keys = ["SOLVER.BASE_LR", name[0], "SEED", name[1], "DATASETS.VAL_FRACTION", 0.1]
        scores = {"val": {"accuracy": 1, "mse": val}, "test": {"accuracy": 1, "mse": test}}
        finish(make_run(name, *keys), scores, metric="mse")
    finish(make_run("unvalidated"), {"test": {"mse": 0.0}})
    assert compare().out.endswith(f"\nBest run by val/mse: {tmp_path}/21/model_best.pth\n")
    best = json.loads(compare("--format", "json").out)["best"]
    assert best["checkpoint"] == f"{tmp_path}/21/model_best.pth" and best["validated"]


BASE, BETTER, SAME = [0.5, 0.9, 0.7, 0.6], [0.52, 0.921, 0.719, 0.622], [0.53, 0.89, 0.72, 0.6]


@pytest.fixture
def paired(make_run):
    for rate, scores in (0.001, BASE), (2, BETTER), (3, SAME):
        for index, accuracy in enumerate(scores):
            repeat = ["SEED", index % 2, "DATASETS.FOLDS", 2, "DATASETS.FOLD", index // 2]
            make_run(
                f"{rate}/{hash((rate, index))}", "SOLVER.BASE_LR", rate, *repeat, accuracy=accuracy
            )


def test_differences_are_those_of_a_paired_t_test(paired, make_run, compare):
    make_run("unpaired", "SOLVER.BASE_LR", 2, "SEED", 7, "DATASETS.FOLDS", 2, accuracy=0.0)
    rows = json.loads(compare("--baseline", "base_lr=1e-3", "--format", "json").out)["rows"]
    assert [row["baseline"] for row in rows] == [True, False, False]
    better, same = (row["metrics"]["val/accuracy"] for row in rows[1:])
    for found, scores in (better, BETTER), (same, SAME):
        expected = stats.ttest_rel(scores, BASE).confidence_interval()
        assert (found["low"], found["high"]) == pytest.approx(tuple(expected), abs=1e-7)
        assert found["pairs"] == 4
    assert (better["verdict"], same["verdict"]) == ("better", "cannot tell apart")
    text = compare("--baseline", "SOLVER.BASE_LR=2").out
    assert re.search(r"BASE_LR 0.001 +val/accuracy +4 +-0.0205 +-0.0226 to -0.0184 +worse", text)
    assert re.search(r"BASE_LR 3 +val/accuracy .* cannot tell apart; about \d+ seeds would", text)
    table = records(compare("--baseline", "base_lr=0.001", "--format", "csv"))
    assert float(table[1]["val/accuracy difference"]) == pytest.approx(0.0205)


@pytest.mark.parametrize(
    ("condition", "message"),
    [("BASE_LR=5", "They have 0.001, 2, 3"), ("SOLVER.LR=2", "SOLVER.BASE_LR"), ("2", "KEY=VALUE")],
)
def test_a_baseline_that_names_no_row(paired, compare, condition, message):
    assert message in compare("--baseline", condition, status=2).err


def test_a_baseline_must_name_one_row(make_run, compare):
    for name in "sgd", "adam":
        for rate in 1, 2:
            make_run(f"{name}{rate}", "SOLVER.OPTIMIZER", name, "SOLVER.BASE_LR", rate)
    assert "fits 2 rows" in compare("--baseline", "SOLVER.OPTIMIZER=SGD", status=2).err
    output = compare("--baseline", "optimizer=sgd,base_lr=2").out
    assert "against OPTIMIZER sgd, BASE_LR 2" in output and "needs 3 or more seeds" in output


def test_plugins_are_a_column_only_if_nothing_else_separates_the_runs(make_run, compare):
    def with_plugin(folder, path):
        text = (folder / "config.yaml").read_text()
        (folder / "config.yaml").write_text(re.sub("PLUGINS: .*", f"PLUGINS: [{path}]", text))

    with_plugin(make_run("a"), "/here/idea.py")
    with_plugin(make_run("b", "SEED", 1), "/there/idea.py")
    make_run("c", "SOLVER.BASE_LR", 1)
    assert [list(row)[:2] for row in records(compare("--format", "csv"))] == [
        ["SOLVER.BASE_LR", "status"]
    ] * 2
    with_plugin(make_run("d"), "/here/other.py")
    assert "[other.py]" in compare().out


def test_the_report_is_one_page_in_which_users_text_stays_text(paired, make_run, compare, tmp_path):
    markup = "</pre></td></text><script>alert(1)</script><img src=x>"
    folder = make_run("<img src=x>", "WANDB.GROUP", markup, "WANDB.PROJECT", "SECRET")
    text = (folder / "config.yaml").read_text()
    (folder / "config.yaml").write_text(text.replace("SECRET", "https://me:hunter22@host/a"))
    compare("--baseline", "BASE_LR=0.001", "--report", tmp_path / "study.html")
    page, tags, texts = (tmp_path / "study.html").read_text(), set(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(page)
    assert {"table", "svg", "polyline"} <= tags and not tags & {"script", "img", "src", "href"}
    words = "".join(texts)
    assert markup in words and "hunter22" not in page
    for expected in "+0.0184 to +0.0226", "SOLVER.BASE_LR", "toolkit train --config", "--baseline":
        assert expected in words
    (tmp_path / "mine.html").write_text("mine")
    assert "--overwrite" in compare("--report", tmp_path / "mine.html", status=2).err
