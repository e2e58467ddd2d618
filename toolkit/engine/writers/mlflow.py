"""MLflow."""

import math
import re

from toolkit.config.section import flatten
from toolkit.utils import credentials, file_io, require

from ..loop import TrainingLoop
from .base import Metrics, Writer


class MlflowWriter(Writer):
    """Logs the config and the metrics to one MLflow run per run folder.

    The run's id is kept in `mlflow_run_id`. MLflow's own environment variables apply, such as
    `MLFLOW_TRACKING_URI`.
    """

    _status = "KILLED"

    def __init__(self) -> None:
        self._mlflow = require("mlflow", extra="mlflow")

    def open(self, trainer: TrainingLoop, first_step: int) -> None:
        client = self._client = self._mlflow.MlflowClient()
        id_file = trainer.output_dir / "mlflow_run_id"
        if not id_file.exists():
            experiment = self._mlflow.set_experiment(trainer.cfg.MLFLOW.EXPERIMENT)
            run = client.create_run(experiment.experiment_id, run_name=trainer.output_dir.name)
            file_io.write_text(id_file, run.info.run_id)
        self._id = id_file.read_text().strip()
        client.update_run(self._id, "RUNNING")
        # MLflow can neither change a parameter nor drop a step, so it keeps the first of each.
        known = client.get_run(self._id).data
        self._last_step = known.metrics.get("iteration", -math.inf)
        config = credentials.hide_all(flatten(trainer.cfg))
        params = {_safe(key): value for key, value in config.items()}
        self._mlflow.log_params(params | known.params, run_id=self._id)

    def write_row(self, row: Metrics) -> None:
        if row["iteration"] > self._last_step:
            self._last_step = row["iteration"]
            self._log(row)

    def write_results(self, metrics: Metrics) -> None:
        self._log(metrics, "result/")
        self._status = "FINISHED"

    def _log(self, values: Metrics, prefix: str = "") -> None:
        named = {_safe(prefix + name): value for name, value in values.items()}
        self._mlflow.log_metrics(named, int(self._last_step) + 1, run_id=self._id)

    def close(self) -> None:
        self._client.set_terminated(self._id, self._status)


def _safe(name: str) -> str:
    """Replace the characters that MLflow refuses in a name."""
    return re.sub(r"[^\w./ -]", "_", name)
