"""A multilayer perceptron, from scikit-learn, that regresses a defect's contrast in ΔE76.

A classifier's logit saturates once a defect is more extreme than the training examples, which leaves an
obvious defect no margin over the threshold. A regressed contrast keeps increasing.
"""

import numpy as np
from sklearn.neural_network import MLPRegressor

from simulator.random_fields import Rng

Layers = list[tuple[np.ndarray, np.ndarray]]
BATCH_SIZE = 256
SNAPSHOT_COUNT = 8
# Targets are clipped here: any higher contrast is equally obvious.
MAX_TARGET_DELTA_E = 35
TARGET_UNIT_DELTA_E = 10
WHITENING_VARIANCE_FLOOR = 4.0


def _compute_input_transform(samples: np.ndarray, whiten: bool) -> np.ndarray:
    """A square matrix for PCA whitening, or else for scaling each feature by its standard deviation."""
    if whiten:
        variances, axes = np.linalg.eigh(np.cov(samples.T))
        return (axes / np.sqrt(variances + WHITENING_VARIANCE_FLOOR)).astype(np.float32)
    deviations = samples.std(0)
    return np.diag(1 / (deviations + 0.1 * deviations.mean() + 1e-6))


class Perceptron:
    """`samples` is (sample_count, feature_count) float32. The initial ones set the normalisation."""

    def __init__(self, rng: Rng, samples: np.ndarray, hidden_sizes: tuple[int, ...], whiten: bool) -> None:
        self._rng = rng
        self._mean = samples.mean(0)
        self._input_transform = _compute_input_transform(samples, whiten)
        self._model = MLPRegressor(
            hidden_layer_sizes=hidden_sizes,
            alpha=0.003,
            batch_size=BATCH_SIZE,
            learning_rate_init=0.005,
            shuffle=False,
            random_state=int(rng.integers(2**31)),
        )

    def fit(
        self,
        samples: np.ndarray,
        contrasts: np.ndarray,
        step_count: int,
        probabilities: np.ndarray | None = None,
    ) -> None:
        """Train on `step_count` more batches, drawn with `probabilities`.

        The weights are averaged over the second half of the run, in place of learning-rate decay.
        """
        inputs = (samples - self._mean) @ self._input_transform
        targets = np.minimum(contrasts, MAX_TARGET_DELTA_E) / TARGET_UNIT_DELTA_E
        draws_per_snapshot = step_count // SNAPSHOT_COUNT * BATCH_SIZE
        snapshots = []
        for indices in self._rng.choice(len(samples), (SNAPSHOT_COUNT, draws_per_snapshot), p=probabilities):
            self._model.partial_fit(inputs[indices], targets[indices])
            snapshots.append([array.copy() for array in self._model.coefs_ + self._model.intercepts_])
        self._parameters = [
            np.mean(arrays, 0) for arrays in zip(*snapshots[SNAPSHOT_COUNT // 2 :], strict=True)
        ]

    def export_layers(self) -> Layers:
        """Each layer's (inputs, outputs) weights and bias, from raw features to ΔE76, with ReLUs between."""
        depth = len(self._parameters) // 2
        (weights, bias), *middle, last = zip(self._parameters[:depth], self._parameters[depth:], strict=True)
        weights = self._input_transform @ weights
        return [
            (weights, bias - self._mean @ weights),
            *middle,
            (TARGET_UNIT_DELTA_E * last[0], TARGET_UNIT_DELTA_E * last[1]),
        ]
