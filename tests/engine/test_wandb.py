"""Weights & Biases, through its real client, offline."""

import pytest

pytest.importorskip("wandb")


@pytest.mark.slow
def test_a_resumed_run_keeps_its_id(job, tmp_path):
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    env |= {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "CACHE", "DATA")}
    first = job("run", "WANDB.ENABLED", "true", fault="SIGTERM@5", env=env).wait(75)
    second = job("run", "WANDB.ENABLED", "true", env=env).wait()
    assert "WandbWriter" not in first.output + second.output
    run_id = (tmp_path / "run" / "wandb" / "run_id").read_text()
    files = sorted((tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb"))
    assert {path.name for path in files} == {f"run-{run_id}.wandb"}
    records = b"".join(path.read_bytes() for path in files)
    assert records.count(b"time/eta") >= 6 and b"result/toy_points_test/accuracy" in records
