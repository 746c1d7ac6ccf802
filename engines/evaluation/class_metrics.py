"""Per-class detection metrics, as in benchmarks: a true positive must also have its label's class."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from engines.detection import multibox
from engines.evaluation.metrics import EvaluatedSheet, pad_boxes
from engines.results import Defect

# Returns the classes in which a detection is ranked, with its score in each.
ClassScorer = Callable[[Defect], dict[str, float]]
# A false positive is not counted if ignored regions cover more than this fraction of it.
MAX_IGNORED_FRACTION = 0.5
# Divided by the label count, this is about the change in F-score that one box makes.
F_SCORE_TOLERANCE = 0.6


def score_top_class(detection: Defect) -> dict[str, float]:
    return {detection.kind: detection.score}


def score_all_classes(detection: Defect) -> dict[str, float]:
    """Score `detection` in every possible class, weighted by that class's probability, as SSD does."""
    probabilities = detection.kind_chances or {detection.kind: 1}
    return {kind: detection.score * probability for kind, probability in probabilities.items()}


def match_detections(
    sheet: EvaluatedSheet, min_iou: float, scorer: ClassScorer
) -> list[tuple[str, float, bool]]:
    """Return (class, score, is_correct) tuples. As in Pascal VOC, a second box on a label is incorrect."""
    boxes = pad_boxes([detection.box for detection in sheet.detections])
    ious = multibox.compute_iou(boxes, pad_boxes([label.box for label in sheet.labels]))
    ignored_areas = multibox.compute_intersections(boxes, pad_boxes(sheet.ignored_boxes)).sum(1)
    is_ignored = ignored_areas > MAX_IGNORED_FRACTION * multibox.compute_areas(boxes)
    predictions = [
        (score, kind, index)
        for index, detection in enumerate(sheet.detections)
        for kind, score in scorer(detection).items()
    ]
    matches = []
    matched_labels = set()
    for score, kind, index in sorted(predictions, reverse=True):
        class_ious = np.r_[ious[index] * [label.kind == kind for label in sheet.labels], 0]
        is_correct = bool(class_ious.max() > min_iou and class_ious.argmax() not in matched_labels)
        if is_correct:
            matched_labels.add(class_ious.argmax())
        if is_correct or not is_ignored[index]:
            matches.append((kind, score, is_correct))
    return matches


def rank_detections(sheets: Sequence[EvaluatedSheet], min_iou: float, scorer: ClassScorer) -> np.ndarray:
    """Return a structured array of `kind`, `score` and `is_correct`, highest score first.

    Among equal scores the false positives come first, so that the order of `sheets` cannot inflate a metric.
    """
    matches = [match for sheet in sheets for match in match_detections(sheet, min_iou, scorer)]
    matches.sort(key=lambda match: (-match[1], match[2]))
    return np.array(matches, [("kind", object), ("score", float), ("is_correct", bool)])


class ClassMetrics:
    """Precision, recall and average precision by class. Faulty sheets that have no labels are excluded."""

    def __init__(self, sheets: Sequence[EvaluatedSheet], min_iou: float):
        sheets = [sheet for sheet in sheets if sheet.labels or not sheet.faulty]
        self.label_counts = Counter(label.kind for sheet in sheets for label in sheet.labels)
        self.top_class_ranking = rank_detections(sheets, min_iou, score_top_class)
        self.all_class_ranking = rank_detections(sheets, min_iou, score_all_classes)

    def compute_average_precision(self, kind: str) -> float:
        """Return the area under the envelope of the precision-recall curve."""
        is_correct = self.all_class_ranking["is_correct"][self.all_class_ranking["kind"] == kind]
        precision = is_correct.cumsum() / np.arange(1, len(is_correct) + 1)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        return float(envelope[is_correct].sum() / self.label_counts[kind])

    def compute_rates(self, threshold: float, kind: str | None = None) -> dict[str, float]:
        """Return precision, recall and F-score of the boxes that `inspect` reports, each in its top class."""
        ranking = self.top_class_ranking
        if kind:
            ranking = ranking[ranking["kind"] == kind]
        is_correct = ranking["is_correct"][ranking["score"] > threshold]
        true_positives = int(is_correct.sum())
        label_count = self.label_counts[kind] if kind else self.label_counts.total()
        return {
            "precision": true_positives / max(1, len(is_correct)),
            "recall": true_positives / max(1, label_count),
            "f_score": 2 * true_positives / max(1, len(is_correct) + label_count),
        }

    def find_best_threshold(self, thresholds: np.ndarray) -> float:
        """Return the median of the `thresholds` whose F-score is within about one box (noise) of the best."""
        f_scores = np.array([self.compute_rates(threshold)["f_score"] for threshold in thresholds])
        near_best = thresholds[
            f_scores >= f_scores.max() - F_SCORE_TOLERANCE / max(1, self.label_counts.total())
        ]
        return float(near_best[len(near_best) // 2])

    def build_summary(self, threshold: float) -> dict[str, Any]:
        kinds = {
            kind: {
                "average_precision": self.compute_average_precision(kind),
                **self.compute_rates(threshold, kind),
            }
            for kind in sorted(self.label_counts)
        }
        mean = sum(rates["average_precision"] for rates in kinds.values()) / max(1, len(kinds))
        return {"mean_average_precision": mean, **self.compute_rates(threshold), "kinds": kinds}
