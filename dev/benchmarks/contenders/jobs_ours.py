"""The jobs of the table of ratios, through the toolkit's interfaces and with its defaults."""

import functools
import importlib
import subprocess
import sys
from pathlib import Path
from typing import Any

from dev.benchmarks import jobs
from dev.benchmarks.plugin import Timed
from dev.benchmarks.trial import DEVICE, Trial
from toolkit import engine
from toolkit.cli.main import main

for _name in "timm", "transformers.models.gpt2.modeling_gpt2", "transformers.models.bert":
    importlib.import_module(_name)  # The peers' imports are not timed either.

_ON_DEVICE = {"MODEL.DEVICE": DEVICE}


def _fit(trial: Trial, model: Any, data: Any, batch: int) -> None:
    trial.export()
    options: dict[str, Any] = {"output_dir": f"{trial.folder}/run", "overrides": _ON_DEVICE}
    engine.fit(model, data, batch_size=batch, epochs=1000, hooks=[Timed()], **options)


def fit_tensors(trial: Trial, size: str) -> None:
    _fit(trial, jobs.mlp(size), jobs.rows(), jobs.MLP_SIZES[size][1])


def fit_dataset(trial: Trial, size: str) -> None:
    _fit(trial, jobs.mlp(size), jobs.NumpyRows(), jobs.MLP_SIZES[size][1])


def fit_ranks(trial: Trial, size: str) -> None:
    jobs.become_two_ranks()
    fit_tensors(trial, size)


def fit_unet(trial: Trial, size: str) -> None:
    _fit(trial, jobs.UNet(), jobs.masks(), int(size))


def evaluate_tensors(trial: Trial, size: str, function: Any = engine.evaluate) -> None:
    batch = jobs.MLP_SIZES[size][1]
    function(jobs.mlp(size), jobs.rows(200_000), batch_size=batch, overrides=_ON_DEVICE)


def _toolkit(*words: Any) -> None:
    if main([str(word) for word in words]):
        sys.exit(1)


def _train(trial: Trial, recipe: str, *settings: str) -> None:
    trial.export()
    timed = ["PLUGINS=dev.benchmarks.plugin", "HOOKS=bench_clock"]
    where = [f"OUTPUT_DIR={trial.folder}/run", f"MODEL.DEVICE={DEVICE}"]
    _toolkit("train", "--config-file", recipe, *where, *settings, *(trial.arguments or timed))


def train_images(trial: Trial, model: str) -> None:
    settings = f"MODEL.NAME=timm/{model}", "MODEL.ARGS.pretrained=false"
    _train(trial, "finetune", f"DATASETS.TRAIN={trial.data}", *settings)


def _train_text(trial: Trial, recipe: str, model: str, data: str, *settings: str) -> None:
    paths = f"MODEL.NAME=hf/{trial.data}/{model}", f"DATASETS.TRAIN={trial.data}/{data}"
    _train(trial, recipe, *paths, f"TEXT.CACHE_DIR={trial.folder}/tokens", *settings)


def train_causal(trial: Trial, size: str) -> None:
    shape = f"SOLVER.IMS_PER_BATCH={jobs.CAUSAL_BATCH}", f"TEXT.MAX_LENGTH={jobs.CONTEXT}"
    _train_text(trial, "language/finetune", "gpt2", "corpus.txt", *shape)


def train_texts(trial: Trial, size: str) -> None:
    _train_text(trial, "language/classify", "bert", "labelled.csv")


def train_masks(trial: Trial, size: str) -> None:
    side, arguments = jobs.SEGMENTERS[size]
    classes = [f"class{number}" for number in range(jobs.MASK_CLASSES)]
    data = {"NAME": "mask_folders", "ARGS": {"root": trial.data, "classes": classes}}
    settings = f"DATASETS.TRAIN={[data]}", f"INPUT.SIZE={side}", f"MODEL.ARGS={arguments}"
    _train(trial, "segmentation/base", *settings)


def train_diffusion(trial: Trial, size: str) -> None:
    side, arguments = jobs.DENOISERS[size]
    settings = f"DATASETS.TRAIN={trial.data}", f"INPUT.SIZE={side}", f"MODEL.ARGS={arguments}"
    length = f"SOLVER.IMS_PER_BATCH={jobs.IMAGE_BATCH}", "SOLVER.MAX_ITER=1000", "DEMO.PERIOD=0"
    _train(trial, "diffusion/base", *settings, *length)


def sample(trial: Trial, count: str) -> None:
    flags = "--count", count, "--steps", jobs.SAMPLING_STEPS, f"MODEL.DEVICE={DEVICE}"
    _toolkit("sample", Path(trial.data, "run"), "--output", f"{trial.folder}/samples", *flags)


def export(trial: Trial, suffix: str) -> None:
    _toolkit("export", Path(trial.data, "run"), "--output", f"{trial.folder}/model.{suffix}")


def eval_only(trial: Trial, size: str) -> None:
    run, batch = Path(trial.data, "run"), f"TEST.IMS_PER_BATCH={jobs.PREDICTION_BATCH}"
    data = f"DATASETS.TEST={trial.data}/{size}"
    _toolkit("train", "--config-file", run / "config.yaml", "--eval-only", data, batch)


def predict(trial: Trial, inputs: str) -> None:
    paths = Path(trial.data, "run"), Path(trial.data, inputs)
    _toolkit("predict", *paths, "--device", DEVICE, "--output", f"{trial.folder}/out.csv")


def sweep(trial: Trial, size: str) -> None:
    rates = ",".join(map(str, jobs.SWEEP_RATES))
    config = Path(jobs.__file__).with_name("mlp.yaml")
    settings = f"SOLVER.MAX_EPOCHS={jobs.SWEEP_EPOCHS}", f"OUTPUT_DIR={trial.folder}/sweep"
    # Both sides start in a new interpreter, since imports are much of a short sweep.
    command = [sys.executable, "-m", "toolkit", "sweep", "--config-file", str(config)]
    subprocess.run([*command, f"SOLVER.BASE_LR={rates}", *settings], check=True)


_JOBS: dict[str, Any] = {
    "fit_tensors": fit_tensors,
    "fit_dataset": fit_dataset,
    "fit_ranks": fit_ranks,
    "fit_unet": fit_unet,
    "evaluate_tensors": evaluate_tensors,
    "predict_tensors": functools.partial(evaluate_tensors, function=engine.predict),
    "train_images": train_images,
    "train_causal": train_causal,
    "train_texts": train_texts,
    "train_masks": train_masks,
    "train_diffusion": train_diffusion,
    "sample": sample,
    "export": export,
    "eval_only": eval_only,
    "predict_images": predict,
    "predict_texts": predict,
    "generate": predict,
    "sweep": sweep,
}


def train(trial: Trial) -> None:
    jobs.run_job(_JOBS, trial)
