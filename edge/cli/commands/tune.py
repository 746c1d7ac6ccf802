"""`sheetgate tune`."""

from pathlib import Path
from typing import Annotated

import typer

from edge.cli.commands import options
from engines.results import Reason

MAX_LISTED_SHEETS = 10


def tune(
    reference: options.ReferenceArgument,
    scans: Annotated[Path, typer.Argument(help="A folder of scans of good sheets.")],
    sensitivity: Annotated[Path, typer.Option(help="The YAML file whose threshold is set. It may be new.")],
    false_rejects_percent: Annotated[
        float, typer.Option(min=0.001, max=50, help="The target, as a percentage of good sheets.")
    ] = 0.1,
    calibration: options.CalibrationFile = None,
    dpi: options.DpiOption = None,
    models: options.ModelsOption = None,
    runtime: options.RuntimeOption = options.RuntimeChoice.auto,
) -> None:
    """Set the threshold from good sheets alone, for a false-reject rate that holds with 95% confidence."""
    from calibration import store
    from calibration.errors import InputError
    from edge.formats.typed_yaml import write_yaml_number
    from edge.offline.batch import BatchInspector, read_sensitivity
    from edge.offline.pairing import pair_scans_with_pages
    from edge.progress import track_progress
    from engines.evaluation.threshold import MAX_THRESHOLD, select_threshold, validate_sheet_count
    from engines.settings import Sensitivity

    pairs = pair_scans_with_pages(reference, scans)
    false_reject_rate = false_rejects_percent / 100
    validate_sheet_count(len(pairs), false_reject_rate)
    settings = read_sensitivity(sensitivity if sensitivity.exists() else None)
    settings = settings.model_copy(update={"threshold": None})
    batch = BatchInspector(
        store.read_calibration_file(calibration) if calibration else None,
        settings,
        models,
        runtime.value,
        dpi=dpi,
    )
    results = [output.inspection for output in track_progress(batch.run(pairs), len(pairs), "Inspecting")]
    failures = [
        result.detail
        for result in results
        if result.detail or result.reason not in (Reason.OK, Reason.DEFECT)
    ]
    if failures:
        raise InputError(
            f"no threshold would pass {len(failures)} of these sheets. Rescan or remove them:\n"
            + "\n".join(failures[:MAX_LISTED_SHEETS])
        )
    threshold = select_threshold([result.score for result in results], false_reject_rate)
    if threshold > MAX_THRESHOLD:
        ranked = sorted(zip(results, pairs, strict=True), key=lambda item: -item[0].score)
        names = ", ".join(
            pair.name for result, pair in ranked[:MAX_LISTED_SHEETS] if result.score > MAX_THRESHOLD
        )
        raise InputError(
            f"{names}: passing these would pass plain defects too, since it needs a threshold above "
            f"{MAX_THRESHOLD}. Check that they are good sheets."
        )
    write_yaml_number(sensitivity, Sensitivity, "threshold", threshold)
    print(f"{sensitivity}: threshold {threshold}, from {len(pairs)} good sheets")
    print(f"With 95% confidence, at most {false_rejects_percent:g}% of sheets like these will be rejected.")
