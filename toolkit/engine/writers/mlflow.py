"""MLflow."""

import math
import re
import time
from collections.abc import Mapping

from toolkit.config.section import flatten
from toolkit.engine.loop import TrainingLoop
from toolkit.utils import credentials, require
from toolkit.utils.file_io import write_text

from .base import Writer


class MlflowWriter(Writer):
    """Logs the config and the metrics to one MLflow run per run folder.

    The run's id is kept in `mlflow_run_id`. MLflow's own environment variables apply, such as
    `MLFLOW_TRACKING_URI`.
    """

    def __init__(self) -> None:
        self._mlflow = require("mlflow", extra="mlflow")
        self._id, self._status = "", "KILLED"

    def open(self, trainer: TrainingLoop, first_step: int) -> None:
        client = self._client = self._mlflow.MlflowClient()
        id_file = trainer.output_dir / "mlflow_run_id"
        if not id_file.exists():
            experiment = self._mlflow.set_experiment(trainer.cfg.MLFLOW.EXPERIMENT)
            run = client.create_run(experiment.experiment_id, run_name=trainer.output_dir.name)
            write_text(id_file, run.info.run_id)
        self._id = id_file.read_text().strip()
        client.update_run(self._id, "RUNNING")
        # MLflow can neither change a parameter nor drop a step, so it keeps the first of each.
        known = client.get_run(self._id).data
        self._last_step = known.metrics.get("iteration", -math.inf)
        config = credentials.hide_all(flatten(trainer.cfg))
        new = {_safe(key): str(config[key]) for key in config if _safe(key) not in known.params}
        client.log_batch(self._id, params=[self._mlflow.entities.Param(*p) for p in new.items()])

    def write_row(self, row: Mapping[str, float]) -> None:
        if row["iteration"] > self._last_step:
            self._last_step = row["iteration"]
            self._log(row)

    def write_results(self, metrics: Mapping[str, float]) -> None:
        self._log({f"result/{name}": value for name, value in metrics.items()})
        self._status = "FINISHED"

    def _log(self, values: Mapping[str, float]) -> None:
        now, step = int(1000 * time.time()), int(self._last_step) + 1
        metric = self._mlflow.entities.Metric
        self._client.log_batch(
            self._id, [metric(_safe(k), v, now, step) for k, v in values.items()]
        )

    def close(self) -> None:
        if self._id:
            self._client.set_terminated(self._id, self._status)


def _safe(name: str) -> str:
    """Replace the characters that MLflow refuses in a name."""
    return re.sub(r"[^\w./ -]", "_", name)
