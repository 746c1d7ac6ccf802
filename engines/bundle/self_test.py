"""A bundle's known-answer self-test, on the runtime that would inspect with it."""

import math
import time
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from calibration import store
from calibration.errors import InputError
from engines.bundle.contents import REPACK_REMEDY, Bundle, KnownAnswer
from engines.bundle.signature import BundleRejectedError
from engines.detection.verifier import PATCH_SHAPE, PATCH_SIZE_PX, predict_patch_logits
from engines.imaging.raster import Raster
from engines.inspector import Inspector
from engines.preprocessing.reference import PreparedReference, prepare_page
from engines.results import InspectionResult, Reason
from engines.runtime.base import EngineError, Graph, Runtime
from engines.runtime.finite import require_finite
from engines.settings import Handling, Sensitivity

# A box that extends further than this beyond the known defect is a false positive.
BOX_TOLERANCE_PX = 24
# The verifier's test patch: a square blot on bare paper.
PAPER_LEVEL = 220
BLOT_LEVEL = 100
BLOT_RADIUS_PX = 3
FAULTY_MODELS_REMEDY = "Ask for a bundle with working models."


@contextmanager
def reject_bundle_on_error() -> Iterator[None]:
    """Convert any exception in the block to a `BundleRejectedError` with the cause "failing"."""
    try:
        yield
    except BundleRejectedError:
        raise
    except (InputError, EngineError) as error:
        raise BundleRejectedError("failing", str(error)) from None
    except Exception as error:
        # An incompatible graph can raise any exception, at any stage of the pipeline.
        detail = f"its graphs don't work with this sheetgate ({error!r}). Ask for a bundle made for it."
        raise BundleRejectedError("failing", detail) from None


def time_inspection(
    inspector: Inspector, page: PreparedReference, scan: Raster
) -> tuple[InspectionResult, float]:
    """Return the result and its duration in seconds.

    On the CPU, that is the smaller of wall time and CPU time, since a running line has the higher priority.
    """
    start_s = time.monotonic()
    start_cpu_s = time.process_time()
    inspection = inspector.inspect(page, scan)
    cpu_s = time.process_time() - start_cpu_s if inspector.runtime_name == "onnxruntime" else math.inf
    require_finite({"score": inspection.score}, FAULTY_MODELS_REMEDY)
    return inspection, min(time.monotonic() - start_s, cpu_s)


def run_self_test(bundle: Bundle, runtime: Runtime) -> float:
    """Return the seconds per sheet, or raise `BundleRejectedError`. Loading the graphs also builds them."""
    metadata = bundle.read_metadata()
    try:
        calibration = store.read_calibration_file(bundle.calibration_path)
        with bundle.test_vectors_path.open("rb") as file, np.lib.npyio.NpzFile(file) as test_vectors:
            reference = test_vectors["page"]
            scans = [test_vectors[answer.name] for answer in metadata.answers]
    except (InputError, OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        detail = f"its known-answer sheets are missing or damaged. {REPACK_REMEDY}"
        raise BundleRejectedError("malformed", detail) from None
    sensitivity = Sensitivity()
    durations_s = []
    with reject_bundle_on_error():
        inspector = Inspector(runtime, calibration, sensitivity, Handling(), bundle.models_directory)
        page = prepare_page(Raster(reference, metadata.dpi), calibration, sensitivity)
        for answer, scan in zip(metadata.answers, scans, strict=True):
            inspection, duration_s = time_inspection(inspector, page, Raster(scan, metadata.dpi))
            if mismatch := _describe_mismatch(answer, inspection):
                raise BundleRejectedError(
                    "wrong answer",
                    f"on {runtime.name} ({runtime.precision}), the known-answer sheet '{answer.name}' "
                    f"{mismatch}. {FAULTY_MODELS_REMEDY}",
                )
            durations_s.append(duration_s)
        if inspector.verifier and not _detects_blot(inspector.verifier):
            raise BundleRejectedError(
                "wrong answer",
                f"on {runtime.name}, its referee can't tell a blot from bare paper. {FAULTY_MODELS_REMEDY}",
            )
    # The minimum, since all sheets have the same size and the first duration includes allocations.
    return min(durations_s)


def _detects_blot(verifier_graph: Graph) -> bool:
    """Test the verifier directly, since the known-answer sheets have no candidate that is sent to it."""
    references = np.full((2, *PATCH_SHAPE), PAPER_LEVEL, np.uint8)
    scans = references.copy()
    blot = slice(PATCH_SIZE_PX // 2 - BLOT_RADIUS_PX, PATCH_SIZE_PX // 2 + BLOT_RADIUS_PX)
    scans[1, blot, blot] = BLOT_LEVEL
    paper_logit, blot_logit = predict_patch_logits(verifier_graph, references, scans)
    return bool(paper_logit < 0 < blot_logit)


def _describe_mismatch(answer: KnownAnswer, inspection: InspectionResult) -> str | None:
    expected = Reason.DEFECT if answer.defect else Reason.OK
    if inspection.reason is not expected:
        return f"has the reason `{inspection.reason.value}`, not `{expected.value}`"
    if answer.defect:
        box = inspection.defects[0].box
        overshoots_px = np.subtract(box, answer.defect) * (-1, -1, 1, 1)
        if (overshoots_px > BOX_TOLERANCE_PX).any():
            return f"has its defect's box at {box}, not at {answer.defect}"
    return None
