"""The two experiments of Grunwald, Hermann and others (SPIE 10752, 2018), on any texture."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import cv2
import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score

from engines.baselines.one_class.classifiers import OneClassNetwork, compute_svm_scores
from engines.decor.network import load_graph
from engines.decor.training.graph_builder import GraphWriter
from engines.decor.training.pretrained import PretrainedBackbone
from engines.runtime.base import Runtime
from simulator.random_fields import Rng

SPOT_PATCH_PX = 32
SPOT_PX = 2
SLIDES_PATCH_PX = 512
LINE_COUNTS = (32, 64, 128)
LINE_LENGTHS_PX = (8, 16, 24)
NOISE_LEVELS = 20
FEATURE_FORMS = ("feature maps", "Gram matrix", "normalised")
BATCH_PX = 128 * 128
POOL4_CHANNELS = 512

# Modifies a square uint8 RGB patch in place.
PatchTransform = Callable[[Rng, np.ndarray], None]


@dataclass(frozen=True)
class Result:
    """ROC AUC and average precision: of the scores, and (`_df`) of the decision function's binary output."""

    anomaly: str
    classifier: str
    features: str
    auc: float
    ap: float
    auc_df: float
    ap_df: float


def compute_inner_products(feature_maps: np.ndarray, form: str) -> tuple[np.ndarray, int]:
    """(samples, samples) float64 inner products of the features in `form`, and the feature count.

    `feature_maps` is (samples, channels, positions).
    """
    sample_count, channel_count, _ = feature_maps.shape
    if form == "Gram matrix":
        # The inner product of two Gram matrices is the sum of squared dot products over pairs of positions.
        vectors = feature_maps.transpose(0, 2, 1).reshape(-1, channel_count)
        rows = [
            ((vectors @ sample) ** 2).reshape(sample_count, -1).sum(1, dtype=float) for sample in feature_maps
        ]
        return np.array(rows), channel_count**2
    features = feature_maps.reshape(sample_count, -1) if form == "feature maps" else (feature_maps**2).sum(2)
    features = features.astype(float)
    return features @ features.T, features.shape[1]


def leave_unchanged(rng: Rng, patch: np.ndarray) -> None:
    """The transform of the reference class."""


def add_noise(rng: Rng, patch: np.ndarray) -> None:
    patch[:] = np.clip(patch + rng.normal(0, NOISE_LEVELS, patch.shape), 0, 255)


def add_spot(rng: Rng, patch: np.ndarray) -> None:
    y, x = rng.integers(len(patch) - SPOT_PX + 1, size=2)
    patch[y : y + SPOT_PX, x : x + SPOT_PX] = 0


def add_lines(line_count: int, length_px: int, rng: Rng, patch: np.ndarray) -> None:
    """`line_count` is for a patch of SLIDES_PATCH_PX, and is scaled by area."""
    for _ in range(max(1, round(line_count * (len(patch) / SLIDES_PATCH_PX) ** 2))):
        angle = rng.uniform(0, np.pi)
        centre = rng.uniform(length_px / 2, len(patch) - length_px / 2, 2)
        offset = np.array([np.cos(angle), np.sin(angle)]) * (length_px - 1) / 2
        cv2.line(patch, *np.round([centre - offset, centre + offset]).astype(int).tolist(), (0, 0, 0))


class Experiments:
    """`texture` is (height, width, 3) uint8 RGB. `patch_count` is per class."""

    def __init__(self, texture: np.ndarray, vgg: PretrainedBackbone, runtime: Runtime, seed: int) -> None:
        self._texture = texture
        self._runtime = runtime
        self._rng = np.random.default_rng(seed)
        writer = GraphWriter()
        self._onnx = writer.serialise_model(maps=vgg.write_vgg_pool4(writer))

    def run_spot_experiment(self, patch_count: int) -> Iterator[Result]:
        return self._evaluate_classifiers(SPOT_PATCH_PX, patch_count, {"2 × 2 spot": add_spot}, FEATURE_FORMS)

    def run_line_experiment(self, patch_count: int, side_px: int) -> Iterator[Result]:
        anomalies: dict[str, PatchTransform] = {
            f"{line_count} lines of {length_px}": partial(add_lines, line_count, length_px)
            for line_count, length_px in product(LINE_COUNTS, LINE_LENGTHS_PX)
        }
        return self._evaluate_classifiers(side_px, patch_count, anomalies, FEATURE_FORMS[-1:])

    def _evaluate_classifiers(
        self, side_px: int, patch_count: int, anomalies: dict[str, PatchTransform], forms: tuple[str, ...]
    ) -> Iterator[Result]:
        """Train on reference and noise patches, then test on other clean patches against each anomaly."""
        transforms = [leave_unchanged, add_noise, leave_unchanged, *anomalies.values()]
        feature_maps = self._extract_features(side_px, patch_count, transforms)
        is_novel = np.arange(2 * patch_count) >= patch_count
        for form in forms:
            products, feature_count = compute_inner_products(feature_maps, form)
            network = OneClassNetwork(self._rng, products, patch_count, feature_count)
            for classifier, decision_values in (
                ("SVM linear", compute_svm_scores(products, patch_count, "linear")),
                ("SVM RBF", compute_svm_scores(products, patch_count, "rbf")),
                ("NN hinge", network.fit_and_score("hinge")),
                ("NN distance", network.fit_and_score("distance")),
            ):
                _, _, clean_scores, *scores_by_anomaly = -decision_values.reshape(-1, patch_count)
                for anomaly, anomaly_scores in zip(anomalies, scores_by_anomaly, strict=True):
                    scores = np.concatenate([clean_scores, anomaly_scores])
                    metrics = [
                        float(metric(is_novel, predictions))
                        for predictions in (scores, scores > 0)
                        for metric in (roc_auc_score, average_precision_score)
                    ]
                    yield Result(anomaly, classifier, form, *metrics)

    def _extract_features(
        self, side_px: int, patch_count: int, transforms: list[PatchTransform]
    ) -> np.ndarray:
        """(samples, channels, positions): VGG's pool4 for `patch_count` random patches per transform."""
        batch_size = max(1, BATCH_PX // side_px**2)
        shape = (side_px, side_px, 3)
        shape_ranges = {"pixels": ((1, *shape), (batch_size, *shape), (batch_size, *shape))}
        graph = load_graph(self._runtime, self._onnx, shape_ranges)
        corner_limits = np.array(self._texture.shape[:2]) - side_px + 1
        batches = []
        for transform, start in product(transforms, range(0, patch_count, batch_size)):
            corners = self._rng.integers(corner_limits, size=(min(batch_size, patch_count - start), 2))
            patches = np.stack([self._texture[y : y + side_px, x : x + side_px] for y, x in corners])
            for patch in patches:
                transform(self._rng, patch)
            batches.append(graph.run(pixels=patches)["maps"].reshape(len(patches), POOL4_CHANNELS, -1))
        return np.concatenate(batches)
