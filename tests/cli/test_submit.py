"""`toolkit submit` without a cluster. tests/slurm has the tests on a real one."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from toolkit.cli import main
from toolkit.cli.launch_folder import explain_exit
from toolkit.cli.slurm.requeue import JobRecord, decide, infer_record
from toolkit.cli.slurm.script import time_limit
from toolkit.config import load_config


@pytest.fixture(autouse=True)
def slurm_programs(tmp_path, monkeypatch):
    """Stand-ins for Slurm's programs, which keep what they were given in their folder."""
    folder = tmp_path / "bin"
    folder.mkdir()
    bodies = {
        "sbatch": f'cat > {folder}/script; printf "%s\\n" "$@" > {folder}/flags; echo "42;cluster"',
        "squeue": f"cat {folder}/queue 2> /dev/null || true",
        "sinfo": "echo 'cpu* (null)'; echo 'big gpu:a100:8(S:0-1)'",
    }
    for name, body in bodies.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.delenv("TOOLKIT_SLURM_SITE", raising=False)
    monkeypatch.chdir(tmp_path)
    return folder


@pytest.fixture
def submit(toy_file, capsys):
    """The command's standard output, or its error if `status` is not 0."""

    def run(*words, status=0, config=toy_file):
        found = main(["submit", "--config-file", str(config), "OUTPUT_DIR", "run", *words])
        output = capsys.readouterr()
        assert found == status, output.err
        return output.err if status else output.out

    return run


def directives(script):
    lines = [line[10:] for line in script.splitlines() if line.startswith("#SBATCH --")]
    return dict(line.partition("=")[::2] for line in lines)


def test_help_of_the_three_commands_needs_no_torch():
    code = (
        "import contextlib, sys; from toolkit.cli import main\n"
        "for name in 'submit', 'sweep', 'compare':\n"
        "    with contextlib.suppress(SystemExit): main([name, '--help'])\n"
        "import toolkit.cli.slurm.job; assert 'torch' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("usage: toolkit")) == (0, 3), result.stderr


def test_a_dry_run_shows_the_script_and_leaves_nothing(submit, tmp_path):
    words = ["--num-gpus", "4", "--num-machines", "2", "--time", "4:00:00", "MODEL.DEVICE", "cuda"]
    assert directives(submit("--dry-run", "--sbatch=--exclusive", *words)) == {
        "job-name": "run",
        "open-mode": "append",
        "output": f"{tmp_path}/run/launch/slurm-%j.out",
        "nodes": "2",
        "ntasks-per-node": "1",
        "gpus-per-node": "4",
        "cpus-per-task": "16",
        "exclusive": "",
        "time": "4:00:00",
        "requeue": "",
        "signal": "B:USR1@120",
    }
    assert not (tmp_path / "run").exists()
    assert not (tmp_path / "bin" / "script").exists()


@pytest.mark.parametrize(
    ("words", "gpus"),
    [
        (["MODEL.DEVICE", "auto"], None),
        (["MODEL.DEVICE", "auto", "--partition", "big"], "1"),
        (["MODEL.DEVICE", "auto", "--partition", "big", "--gres", "gpu:a100:1"], None),
        (["MODEL.DEVICE", "cpu", "--partition", "big"], None),
    ],
)
def test_gpus_are_requested_where_they_would_be_used(submit, slurm_programs, words, gpus):
    submit(*words)
    assert directives((slurm_programs / "script").read_text()).get("gpus-per-node") == gpus


def test_later_edits_and_submissions_do_not_change_a_job(
    submit, toy_file, slurm_programs, tmp_path
):
    config, frozen = tmp_path / "mine.yaml", []
    for rate in (0.25, 0.5):
        config.write_text(f"_BASE_: {toy_file}\nSOLVER: {{BASE_LR: {rate}}}\n")
        assert "Submitted job 42." in submit("SEED", "7", config=config)
        script = (slurm_programs / "script").read_text()
        frozen += [line[7:] for line in script.splitlines() if line.startswith("config=")]
    first, second = map(load_config, frozen)
    assert (first.SOLVER.BASE_LR, second.SOLVER.BASE_LR, first.SEED) == (0.25, 0.5, 7)
    assert str(tmp_path / "run") == first.OUTPUT_DIR
    assert "--requeue" in (slurm_programs / "flags").read_text().split()


def test_a_queued_run_is_not_submitted_twice(submit, slurm_programs):
    submit()
    (slurm_programs / "queue").write_text("41\n42\n")
    assert "Job 42 is already queued" in submit(status=2)


def test_users_text_stays_text_when_the_script_runs(submit, tmp_path):
    odd = "a b'c\"$(touch hacked);`touch hacked`"
    python = tmp_path / "my python"
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$GREETING" "$@"\n')
    python.chmod(0o755)
    (tmp_path / f"{odd}.pth").touch()
    (tmp_path / "site.yaml").write_text(f"PYTHON: {python}\nSETUP: export GREETING=hello\n")
    words = ["--site", "site.yaml", "--job-name", odd, "--resume-from", f"{odd}.pth"]
    script = submit("--dry-run", *words, "OUTPUT_DIR", odd)
    output = subprocess.run(["bash"], input=script, capture_output=True, text=True, check=True)
    greeting, _, _, config, *flags = output.stdout.splitlines()
    assert greeting == "hello"
    assert config.startswith(f"{tmp_path}/{odd}/launch/config-")
    assert flags == ["--resume", "--num-gpus", "1", "--resume-from", f"{tmp_path}/{odd}.pth"]
    assert not (tmp_path / "hacked").exists()


def test_a_failing_set_up_line_ends_the_job(submit):
    script = submit("--dry-run", "--setup", "(exit 9)")
    assert subprocess.run(["bash"], input=script, text=True).returncode == 9


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_flags_go_over_the_site_file(submit, tmp_path, monkeypatch, encoding, newline):
    text = """\
sbatch:
  Partition: big
  time: 1:30
  --mail_type: [END, FAIL]
  exclusive: Yes
  contiguous: true
SETUP: |
  module load cuda
  export A=1
SAVE_LEAD: 45
"""
    (tmp_path / "site.yaml").write_text(text, encoding, newline=newline)
    monkeypatch.setenv("TOOLKIT_SLURM_SITE", "site.yaml")
    flags = ["--partition", "cpu", "--sbatch", "contiguous=false", "--setup", "export B=2"]
    script = submit("--dry-run", *flags)
    expected = {"partition": "cpu", "time": "1:30", "mail-type": "END,FAIL", "exclusive": ""}
    assert directives(script).items() >= (expected | {"signal": "B:USR1@45"}).items()
    assert "contiguous" not in script
    assert "\nmodule load cuda\nexport A=1\nexport B=2\n" in script


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("SOLVER.BASE_RL 1", "Did you mean BASE_LR"),
        ("MODEL.ARGS.widht 3", "width"),
        ("MODEL.WEIGHTS absent.pth", "does not exist"),
        ("--resume-from absent.pth", "does not exist"),
        ("DATASETS.TRAIN photos/train", "does not exist"),
        ("--machine-rank 1", "Slurm places the machines"),
        ("--time soon", "expected minutes"),
        ("--time 5 --save-lead 300", "less than 300"),
        ("--sbatch no-requeue", "cannot be set"),
        ("--sbatch p=big", "long name"),
        ("--job-name 'a\ntouch hacked'", "expected one line"),
        ("--sbatch ntasks=2 --num-gpus 2", "one rank"),
        ("--sbatch nodes=3 --num-machines 2", "disagree"),
        ("--setup 'echo \"open'", "not valid bash"),
        ("--site absent.yaml", "Cannot read"),
        ("OUTPUT_DIR 'a\nb'", "control character"),
    ],
)
def test_a_mistake_is_caught_before_submitting(submit, slurm_programs, words, message):
    assert message.lower() in submit(*shlex.split(words), status=2).replace("SOLVER.", "").lower()
    assert not (slurm_programs / "script").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SBACH: {time: 5}", "Did you mean SBATCH"),
        ("SBATCH: [a]", "expected `key: value` lines"),
        ("SBATCH: {job-name: a, job_name: b}", "twice"),
        ("SBATCH:\n  time:\n", "has no value"),
        ("SAVE_LEAD: soon", "whole number"),
    ],
)
def test_a_bad_site_file_is_named(submit, tmp_path, text, message):
    (tmp_path / "site.yaml").write_text(text)
    error = submit("--site", "site.yaml", status=2)
    assert "site.yaml" in error and message in error


def test_an_earlier_run_is_treated_as_train_would(submit, train):
    folder = train("run")
    assert "Add --resume" in submit(status=2)
    assert "SEED: 0 -> 1" in submit("--resume", "SEED", "1", status=2)
    assert "already finished" in submit("--resume")
    assert f"{folder}/eval/launch" in submit("--eval-only")
    assert "Submitted" in submit("--resume", "SOLVER.MAX_EPOCHS", "4")
    assert json.loads((folder / "status.json").read_text())["state"] == "finished"


def test_inputs_may_come_from_an_earlier_job(submit):
    assert "Submitted" in submit("--sbatch", "dependency=afterok:7", "MODEL.WEIGHTS", "later.pth")


def test_time_limits_are_read_as_slurm_reads_them():
    minutes = {"90": 90, "1:30": 2, "2:03:00": 123, "1-2": 1560, "1-2:3": 1563, "0-0:0:1": 1}
    assert {text: time_limit(text) / 60 for text in minutes} == minutes
    assert time_limit("UNLIMITED") == 0


def test_a_short_limit_gets_a_short_lead(submit):
    assert directives(submit("--dry-run", "--time", "2"))["signal"] == "B:USR1@30"


@pytest.mark.parametrize(
    ("record", "warned", "progressed", "requeue"),
    [
        (JobRecord("RUNNING"), True, True, True),
        (JobRecord("SIGNALING"), True, True, True),
        (JobRecord("RUNNING"), True, False, False),
        (JobRecord("RUNNING"), False, True, False),  # scancel --signal
        (JobRecord("COMPLETING"), False, True, False),  # scancel
        (JobRecord("COMPLETING"), True, True, False),  # scancel during the save
        (JobRecord("COMPLETING", "TimeLimit"), False, True, True),
        (JobRecord("COMPLETING", "TimeLimit"), False, False, False),
        (JobRecord("COMPLETING", restarts=1, started=10, preempted=50), False, True, False),
        (JobRecord("COMPLETING", started=10, preempted=50, ended=50), False, False, True),
        (JobRecord("RUNNING", started=10, preempted=50, ended=350), False, True, True),  # grace
        (JobRecord("COMPLETING", started=10, preempted=50, ended=60), False, True, False),
        (JobRecord("COMPLETING", started=99, preempted=50, ended=200), False, True, False),
    ],
)
def test_when_to_requeue(record, warned, progressed, requeue):
    assert decide(record, 0, warned, progressed, "CANCELLED DUE TO PREEMPTION")[0] is requeue


def test_scancel_at_the_very_start_of_a_grace_period_is_final():
    record = JobRecord("COMPLETING", started=10, preempted=50, ended=50)
    assert not decide(record, 0, False, True, "*** STEP 1.0 ON a CANCELLED AT 12:00 ***")[0]


@pytest.mark.parametrize(
    ("warned", "terminated", "notice", "requeue"),
    [
        (True, False, "", True),
        (True, True, "CANCELLED AT 12:00", False),
        (False, True, "CANCELLED AT 12:00 DUE TO TIME LIMIT", True),
        (False, True, "CANCELLED AT 12:00 DUE TO PREEMPTION", True),
        (True, True, "CANCELLED AT 12:00 DUE TO JOB REQUEUE", False),
    ],
)
def test_when_to_requeue_if_squeue_never_answers(warned, terminated, notice, requeue):
    assert decide(infer_record(3, terminated, notice), 3, warned, True, notice)[0] is requeue


def test_a_job_inherits_nothing_of_the_job_that_submits_it(submit, slurm_programs, monkeypatch):
    (slurm_programs / "sbatch").write_text(f"#!/bin/sh\nenv > {slurm_programs}/env; echo 42\n")
    own = ["SLURM_JOB_ID", "SLURM_ARRAY_TASK_ID", "SLURM_RESTART_COUNT", "RANK", "MASTER_ADDR"]
    for name in [*own, "SLURM_CONF", "SBATCH_ACCOUNT"]:
        monkeypatch.setenv(name, "1")
    submit()
    passed = {line.partition("=")[0] for line in (slurm_programs / "env").read_text().splitlines()}
    assert passed >= {"SLURM_CONF", "SBATCH_ACCOUNT"} and not passed & set(own)


def test_a_failure_is_explained_from_the_output():
    trace = 'Traceback (most recent call last):\n  File "a.py"\n    1 / 0\nZeroDivisionError: no\n'
    assert explain_exit(1, f"step 1\n{trace}srun: error: task 0\n") == "ZeroDivisionError: no"
    assert explain_exit(2, "error: Bad keys:\n  A\n") == "Bad keys:\n  A"
    assert explain_exit(137, "step 1\n").startswith("It was killed by SIGKILL.")
    assert explain_exit(-11, trace) == "It was killed by SIGSEGV."
    assert explain_exit(3, "") == "It exited with status 3."
