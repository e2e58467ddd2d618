"""A classifier with a feature bank beside it: building, tuning, evaluating and predicting."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from toolkit.config import CfgNode
from toolkit.data import BatchPlan
from toolkit.evaluation import collect_metrics
from toolkit.modeling import forward_features, get_head
from toolkit.tasks import ClassificationTask
from toolkit.utils import UserError, comm, digest, file_io, seeding

from .bank import FeatureBank
from .checks import check_config, check_head
from .data import keep_per_class
from .features import Extracted, Extractor
from .report import write_neighbours, write_tuning
from .search import QUERY_CHUNK, in_chunks
from .stored import write_feature_file
from .tuning import Grid, Setting, candidate_ks, tune

# This floor keeps the reported loss finite when no neighbour has the true label.
_LEAST_PROBABILITY = 1e-12


class JointClassifier(ClassificationTask):
    """The part of the `knn` task that builds and tunes the bank, evaluates and predicts.

    Attributes:
        bank: The training set's features under the weights that were last evaluated. Its `notes`
            hold the tuned settings, `alone` and `joint`, and digests of the weights and data from
            which the bank and the settings were computed.
        has_images: False if the data consists of features, which are neither cached nor drawn.
    """

    has_images = True

    def __init__(self, cfg: CfgNode, info: Mapping[str, Any]) -> None:
        super().__init__(cfg, info)
        keys, num_classes = cfg.KNN, self.info["num_classes"]
        check_config(cfg, self.has_images)
        check_head(self.model, self.spec, num_classes)
        self.train_type: str = keys.TRAIN_TYPE
        self.bank = FeatureBank(num_classes, keys.CENTER, keys.SIMILARITY)
        folder = Path(keys.CACHE_DIR or file_io.cache_dir() / "knn")
        cached = self.has_images and keys.CACHE and self.train_type != "finetune"
        self.extract = Extractor(
            self.model,
            self.spec,
            keys.POOL,
            self.build_eval_loader,
            folder if cached else None,
            self.offers_channels_last,
        )
        self._fits_weights = False

    # Data

    @classmethod
    def read_dataset(cls, cfg: CfgNode, spec: CfgNode, key: str) -> Any:
        """Return one entry of `DATASETS.*` in full, before `KNN.PER_CLASS` is applied."""
        if spec.NAME.lower().endswith(".npz"):
            raise UserError(f"{key}: for stored features, use the recipe knn/features.")
        return super().build_dataset(cfg, spec, key)

    @classmethod
    def build_dataset(cls, cfg: CfgNode, spec: CfgNode, key: str) -> Any:
        """Return one entry of `DATASETS.*`, with training data cut down to `KNN.PER_CLASS`.

        Raises:
            UserError: If the dataset is a stream.
        """
        dataset = cls.read_dataset(cfg, spec, key)
        if isinstance(dataset, IterableDataset):
            raise UserError(
                f"{key}: the knn task finds images by index, so it cannot use a stream."
            )
        if key == "DATASETS.TRAIN" and cfg.KNN.PER_CLASS:
            return keep_per_class(dataset, cfg.KNN.PER_CLASS, cfg.DATASETS.SPLIT_SEED)
        return dataset

    def build_eval_datasets(self, split: str) -> dict[str, Any]:
        """Return a split's datasets by name, and remember those of `VAL` for tuning."""
        datasets = super().build_eval_datasets(split)
        if split == "VAL" and datasets:
            self.held_out = list(datasets.values())
        return datasets

    @functools.cached_property
    def train_data(self) -> Any:
        """The training set, which fills the bank."""
        return self.checked(self.splits.train, "DATASETS.TRAIN")

    @functools.cached_property
    def held_out(self) -> list[Any]:
        """The validation sets, on which the kNN is tuned."""
        if self.splits.held_out is not None:
            return [self.checked(self.splits.held_out, "DATASETS.TRAIN")]
        seed = seeding.derive_seed(self.cfg.SEED, "VAL")
        with comm.main_process_first(), seeding.isolated_rng(seed):
            return list(self.build_eval_datasets("VAL").values())

    # The bank

    def setting(self, which: str) -> Setting:
        """Return the tuned k, temperature and mix. `which` is `alone` (the kNN) or `joint`."""
        return Setting(*self.bank.notes[which])

    def refresh(self, plan: BatchPlan) -> None:
        """Rebuild or retune the bank if the weights, the data or the `KNN` keys have changed."""
        bank, whole = self.bank, unlimited(plan)
        filled_from = digest(self.extract.key(self.train_data, whole), bank.center)
        if bank.notes.get("filled_from") != filled_from:
            features = self.extract(self.train_data, whole)
            bank.fill(features.vectors, features.labels)
            bank.notes = {"filled_from": filled_from, "backbone": self.extract.backbone_digest()}
        grid, head = self._grid(), self._head_digest()
        held_out = [self.extract.key(dataset, plan) for dataset in self.held_out]
        tuned_on = digest(grid, bank.similarity, head, held_out)
        if bank.notes.get("tuned_on") != tuned_on:
            bank.notes |= self._tune(grid, plan) | {"tuned_on": tuned_on, "head": head}

    def _grid(self) -> Grid:
        keys = self.cfg.KNN
        ks = candidate_ks(keys.K, self.bank.size, self.bank.num_classes)
        return Grid(ks, keys.TEMPERATURE, [1.0] if self.train_type == "knn" else keys.MIX)

    def _head_digest(self) -> str:
        return digest(*get_head(self.model).state_dict().values())

    def _tune(self, grid: Grid, plan: BatchPlan) -> dict[str, Any]:
        if not self.held_out:
            (fixed,) = grid.settings()
            return {"alone": list(fixed._replace(mix=1.0)), "joint": list(fixed)}
        shards = [self._shard(dataset, plan) for dataset in self.held_out]
        vectors, embeddings, labels = map(torch.cat, zip(*shards, strict=True))
        return tune(self.bank, vectors, self._head_logits(embeddings), labels, grid)

    def _shard(self, dataset: Any, plan: BatchPlan) -> Extracted:
        rows = plan.test_shard(len(dataset))
        return Extracted(*(each[rows.start : rows.stop] for each in self.extract(dataset, plan)))

    def _head_logits(self, embeddings: Tensor) -> Tensor:
        logits: Tensor = get_head(self.model)(embeddings.to(self.bank.mean.device))
        return logits.float()

    # Evaluation and prediction

    def evaluate(
        self, datasets: Mapping[str, Any], plan: BatchPlan, output_dir: Path | None = None
    ) -> dict[str, dict[str, float]]:
        """Score the joint prediction, after refreshing the bank if there is training data.

        Evaluators receive `(None, labels)` as their inputs, because scoring works on features.

        Returns:
            The metrics of each dataset: those of the evaluators, `knn_accuracy`, the tuned settings
            and, unless `KNN.TRAIN_TYPE` is `knn`, `classifier_accuracy`.

        Raises:
            UserError: If there is no training data, and the stored bank is missing or stale.
        """
        if self.cfg.DATASETS.TRAIN:
            self.refresh(plan)
        else:
            self._check_bank()
        results = {}
        for name, dataset in datasets.items():
            evaluators = self.build_evaluators(name, dataset, output_dir)
            results[name] = self._score(self._shard(dataset, plan), evaluators)
            if output_dir and self.cfg.DATASETS.TRAIN and self.has_images:
                self._write_reports(dataset, plan, output_dir / name)
        if output_dir and comm.is_main_process() and "table" in self.bank.notes:
            write_tuning(output_dir / "tuning.csv", self.bank.notes["table"])
        return results

    def lower_is_better(self, metric: str) -> bool | None:
        """Also know the accuracies of the two parts."""
        is_own = metric in ("knn_accuracy", "classifier_accuracy")
        return False if is_own else super().lower_is_better(metric)

    def _write_reports(self, dataset: Any, plan: BatchPlan, folder: Path) -> None:
        features, classes = self.extract(dataset, plan), self.info["classes"]
        if comm.is_main_process():
            path = folder / "neighbours.png"
            write_neighbours(
                path, self.bank, self.train_data, dataset, features, self.spec, classes
            )
        if self.cfg.KNN.SAVE_FEATURES and all(dataset is not each for each in self.held_out):
            parts = self.train_data, *self.held_out
            labelled = [self.extract(part, unlimited(plan)) for part in parts]
            if comm.is_main_process():
                write_feature_file(folder / "features.npz", labelled, features, classes)

    def _score(self, features: Extracted, evaluators: list[Any]) -> dict[str, float]:
        alone, joint = self.setting("alone"), self.setting("joint")
        for evaluator in evaluators:
            evaluator.reset()

        def process(chunk: tuple[Tensor, ...]) -> list[Tensor]:
            vectors, embeddings, labels = chunk
            logits, labels = self._head_logits(embeddings), labels.to(self.bank.mean.device)
            found = self.bank.neighbours(vectors, max(alone.k, joint.k))
            mixed = self._mix(logits, self.bank.vote(found, joint.k, joint.temperature))
            for evaluator in evaluators:
                evaluator.process((None, labels), mixed)
            votes = self.bank.vote(found, alone.k, alone.temperature)
            return [each.argmax(1) == labels for each in (logits, votes)]

        hits = comm.gather_outputs(process, in_chunks(features, QUERY_CHUNK))
        classifier, knn = (float(each.double().mean()) for each in hits)
        metrics = collect_metrics(evaluators)
        metrics |= {"knn_accuracy": knn, "knn_k": alone.k}
        metrics["knn_temperature"] = alone.temperature
        if self.train_type != "knn":
            metrics["classifier_accuracy"] = classifier
            metrics |= {f"joint_{name}": value for name, value in joint._asdict().items()}
        return metrics

    def _mix(self, logits: Tensor, votes: Tensor) -> Tensor:
        joint = torch.lerp(logits.float().softmax(1), votes, self.setting("joint").mix)
        return joint.clamp_min(_LEAST_PROBABILITY).log()

    def inference(self, batch: tuple[Tensor, Any]) -> Tensor:
        """Return the log-probabilities (N, classes) of the joint prediction.

        Raises:
            UserError: If the bank is missing, or was built with other weights or preprocessing.
        """
        if not (self._fits_weights or torch.compiler.is_exporting()):
            self._check_bank()
            self._fits_weights = True
        found, joint = forward_features(self.model, batch[0]), self.setting("joint")
        votes = self.bank(found.pooled(self.cfg.KNN.POOL), joint.k, joint.temperature)
        return self._mix(found.logits, votes)

    def predict(self, images: Tensor) -> Tensor:
        """Return the joint probabilities (N, classes) of preprocessed images (N, C, H, W)."""
        return self.inference((self.laid_out(images), None)).softmax(1)

    def _check_bank(self) -> None:
        made_with = self.bank.notes.get("backbone"), self.bank.notes.get("head")
        if made_with != (self.extract.backbone_digest(), self._head_digest()):
            raise UserError(
                "The checkpoint has no feature bank, or one that was made or tuned with other "
                "weights or preprocessing. Use a knn run's model_best.pth or model_final.pth with "
                "its own INPUT, KNN.POOL and MODEL.WEIGHTS_KIND, or evaluate with DATASETS.TRAIN."
            )


def unlimited(plan: BatchPlan) -> BatchPlan:
    """Lift `TEST.MAX_BATCHES` from `plan`. It limits what is scored, but never the bank."""
    return dataclasses.replace(plan, max_test_samples=None)
