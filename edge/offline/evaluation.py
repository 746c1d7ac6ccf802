"""An evaluation's metrics, as text and as a plot."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from engines.decision.scores import (
    NEAR_MISS_LOGIT_MARGIN,
    convert_logit_to_score,
    convert_score_to_logit,
)
from engines.evaluation.metrics import DetectionMetrics, estimate_rate
from engines.evaluation.simulation import SheetEvaluation

RATE_TITLES = {
    "defects_missed": "Defects missed",
    "boxes_false": "Boxes that are false",
    "good_sheets_rejected": "Good sheets rejected",
    "faulty_sheets_passed": "Faulty sheets passed",
    "verdicts_agreeing": "Float and INT8 agree",
    "missed_at_other_precision": "Missed at the other one",
}


def compare_precisions(
    outcomes: Sequence[SheetEvaluation], threshold: float, min_iou: float
) -> dict[str, Any]:
    """Return how often float and INT8 give the same verdict, and the miss rate at the second precision."""
    first, second = zip(*(outcome.sheets_by_precision.values() for outcome in outcomes), strict=True)
    agreement_count = sum(
        a.is_rejected(threshold) == b.is_rejected(threshold) for a, b in zip(first, second, strict=True)
    )
    missed = DetectionMetrics(second, min_iou).build_summary(threshold)["defects_missed"]
    return {
        "verdicts_agreeing": estimate_rate(agreement_count, len(outcomes)),
        "missed_at_other_precision": missed,
    }


def summarise_registration(outcomes: Sequence[SheetEvaluation]) -> dict[str, Any]:
    """Return the mean and the 99th percentile of the end-point error in pixels, beside OpenCV's DIS."""
    errors = np.vstack([outcome.flow_errors_px for outcome in outcomes])
    statistics = {
        name: {"mean": float(column.mean()), "p99": float(np.percentile(column, 99))}
        for name, column in zip(("sheetgate", "DIS"), errors.T, strict=True)
        if len(column)
    }
    return {"registration_px": statistics}


def format_rate(title: str, rate: dict[str, Any]) -> str:
    low, high = rate["bounds_percent"]
    counts = f"{rate['count']:>5} of {rate['of']:<6}"
    return f"{title:<24}{rate['percent']:6.2f}%  {counts} 95% bounds {low:.2f} to {high:.2f}%"


def format_class_report(by_class: dict[str, Any]) -> Iterator[str]:
    yield f"\n{'By class':<24}{'AP':>8}{'precision':>11}{'recall':>9}{'F-score':>9}"
    overall = by_class | {"average_precision": by_class["mean_average_precision"]}
    for name, rates in (*by_class["kinds"].items(), ("all (mAP)", overall)):
        yield (
            f"  {name:<22}{rates['average_precision']:8.2%}{rates['precision']:11.2%}"
            f"{rates['recall']:9.2%}{rates['f_score']:9.2%}"
        )


def format_method_table(rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Yield the lines of the paper's Table 1, with the published figures in brackets."""
    yield f"{'False boxes':>37}{'Missed':>16}{'AP':>13}{'Good rejected':>15}{'CPU ms':>8}{'Parameters':>12}"
    for row in rows:
        paper_false, paper_missed = (
            "" if percent is None else f"({percent:g}%)" for percent in row["paper"].values()
        )
        false_rejects = "{count} of {of}".format(**row["good_sheets_rejected"])
        yield (
            f"{row['method']:<26}{row['boxes_false']['percent']:10.1f}% {paper_false:<8}"
            f"{row['defects_missed']['percent']:6.1f}% {paper_missed:<6}{row['average_precision']:6.1%}"
            f"{false_rejects:>15}{row['cpu_ms_a_sheet']:8.0f}{row['parameters']:12,}"
        )
    yield f"{rows[0]['defects_missed']['of']} defects. The paper's figures are in brackets."


def format_rates(summary: dict[str, Any]) -> Iterator[str]:
    yield from (
        format_rate(title, summary[key])
        for key, title in RATE_TITLES.items()
        if summary.get(key, {}).get("of")
    )
    yield f"{'Average precision':<24}{100 * summary['average_precision']:6.2f}%"


def format_report(summary: dict[str, Any]) -> Iterator[str]:
    yield f"At threshold {summary['threshold']:.3f}:"
    yield from format_rates(summary)
    for key in ("kind", "size"):
        yield f"\nMissed by {key}:"
        yield from (format_rate(f"  {name}", rate) for name, rate in summary[f"missed_by_{key}"].items())
    if "by_class" in summary:
        yield from format_class_report(summary["by_class"])
    for name, errors in summary.get("registration_px", {}).items():
        yield f"Registration, {name}: mean {errors['mean']:.2f} px, 99th percentile {errors['p99']:.2f} px"
    if summary["false_rejects"]:
        yield "\nGood sheets rejected: " + ", ".join(
            f"{name} ({reason})" for name, reason in summary["false_rejects"].items()
        )
    if summary["escapes"]:
        yield "Faulty sheets passed: " + ", ".join(summary["escapes"])


def plot_error_rates(metrics: DetectionMetrics, threshold: float, file: Path) -> None:
    """Plot the miss rate against the false-reject rate, over a sweep of the threshold."""
    from matplotlib.figure import Figure

    good_count = max(1, sum(not sheet.faulty for sheet in metrics.sheets))
    defect_count = len(metrics.labels)
    min_threshold = convert_logit_to_score(convert_score_to_logit(threshold) - NEAR_MISS_LOGIT_MARGIN)
    thresholds = np.r_[threshold, np.linspace(min_threshold, 0.999, 100)]
    false_percent = [100 * len(metrics.find_false_rejects(value)) / good_count for value in thresholds]
    missed_percent = [
        100 * metrics.get_missed_mask(value).sum() / max(1, defect_count) for value in thresholds
    ]
    figure = Figure(layout="tight")
    axes = figure.subplots()
    axes.plot(false_percent[1:], missed_percent[1:])
    axes.plot(false_percent[0], missed_percent[0], "o", label=f"threshold {threshold:.3f}")
    axes.set_xscale("symlog", linthresh=100 / good_count)
    axes.set(
        xlabel=f"good sheets rejected (% of {good_count})",
        ylabel=f"defects missed (% of {defect_count})",
        ylim=(0, 25),
    )
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file, dpi=120)
