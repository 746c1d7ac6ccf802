"""The one-class classifiers of Grunwald, Hermann and others (SPIE 10752, 2018), in kernel form.

A Gram matrix has 262,144 features. Gradient descent from Gaussian weights depends on the samples only through
their inner products, so the same network can be trained on those, at a cost independent of the feature count.
"""

from typing import Literal

import numpy as np
from sklearn.svm import OneClassSVM

from simulator.random_fields import Rng

HIDDEN_UNITS = 1000
LEARNING_RATE = 1e-3
EPOCHS = 1000
# The slides give no values for the next three. nu is the fraction of references classified as novel.
NU = 0.01
RHO = 0.05
WEIGHT_DECAY = 1e-2
# Samples are scaled to this squared norm. Otherwise a defect, which enlarges features, scores as more normal.
SQUARED_NORM = 128


def compute_svm_scores(
    products: np.ndarray, reference_count: int, kernel: Literal["linear", "rbf"]
) -> np.ndarray:
    """Each sample's decision value; negative is novel. `products` is (samples, samples), references first."""
    squared_norms = products.diagonal()
    to_references = products[:, :reference_count]
    if kernel == "rbf":
        squared_distances = squared_norms[:, None] + squared_norms[:reference_count] - 2 * to_references
        kernel_matrix = np.exp(-2 * squared_distances / squared_distances[:reference_count].mean())
    else:
        kernel_matrix = to_references / squared_norms[:reference_count].mean()
    svm = OneClassSVM(kernel="precomputed", nu=NU).fit(kernel_matrix[:reference_count])
    return svm.decision_function(kernel_matrix)


class OneClassNetwork:
    """`products` is (samples, samples): the references, as many noise samples, then any test samples."""

    def __init__(self, rng: Rng, products: np.ndarray, reference_count: int, feature_count: int) -> None:
        norms = np.sqrt(products.diagonal())
        scaled = SQUARED_NORM * products / norms / norms[:, None]
        eigenvalues, eigenvectors = np.linalg.eigh(scaled)
        # Xavier initialisation, in the subspace that the samples span.
        weights = rng.normal(0, np.sqrt(2 / (feature_count + HIDDEN_UNITS)), (len(scaled), HIDDEN_UNITS))
        self._initial_preactivations = (eigenvectors * np.sqrt(eigenvalues.clip(0)) @ weights).astype(
            np.float32
        )
        self._initial_output_weights = rng.normal(0, np.sqrt(2 / (HIDDEN_UNITS + 1)), HIDDEN_UNITS).astype(
            np.float32
        )
        # Adding 1 gives the hidden layer a bias.
        self._products = (scaled + 1).astype(np.float32)
        self._reference_count = reference_count

    def fit_and_score(self, loss: Literal["hinge", "distance"]) -> np.ndarray:
        """Train from the initial weights. Returns each sample's output minus the references' nu-quantile."""
        training_count = self._reference_count * (2 if loss == "distance" else 1)
        compute_gradients = _compute_distance_gradients if loss == "distance" else _compute_hinge_gradients
        preactivations = self._initial_preactivations[:training_count].copy()
        output_weights = self._initial_output_weights.copy()
        total_updates = np.zeros_like(preactivations)
        # Weight decay scales all preactivations equally, so it is applied as a power of this factor.
        decay_factor = 1 - LEARNING_RATE * WEIGHT_DECAY
        for epoch in range(1, EPOCHS + 1):
            scale = decay_factor ** (epoch - 1)
            hidden = np.maximum(preactivations, 0)
            gradients = compute_gradients(hidden @ output_weights * scale)
            (active,) = np.nonzero(gradients)
            step = (LEARNING_RATE * gradients[active]).astype(np.float32)
            update = np.outer(step, output_weights) * (hidden[active] > 0) / decay_factor**epoch
            output_weights = decay_factor * output_weights - step @ hidden[active] * scale
            total_updates[active] += update
            preactivations -= self._products[:training_count, active] @ update
        hidden = np.maximum(
            self._initial_preactivations - self._products[:, :training_count] @ total_updates, 0
        )
        outputs = hidden @ output_weights * decay_factor**EPOCHS
        return outputs - np.quantile(outputs[: self._reference_count], NU)


def _compute_hinge_gradients(outputs: np.ndarray) -> np.ndarray:
    """The gradient of mean(max(0, r - outputs)) - r, with r fixed at the nu-quantile."""
    return (outputs <= np.quantile(outputs, NU)) / -len(outputs)


def _compute_distance_gradients(outputs: np.ndarray) -> np.ndarray:
    """The gradient of 1 - tanh(R_ref - R_noise). Each R is a class's mean output up to its rho-quantile."""
    by_class = outputs.reshape(2, -1)
    in_quantile = by_class <= np.quantile(by_class, RHO, axis=1, keepdims=True)
    weights = (in_quantile / in_quantile.sum(1, keepdims=True) * [[1], [-1]]).ravel()
    return -(1 - np.tanh(weights @ outputs) ** 2) * weights
