"""One thread's CPU time on A4 PDFs unlike the pages of `bench`: `python -m benchmarks.documents`."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

from calibration.flat_field import estimate_flat_field
from calibration.store import Calibration
from edge.__main__ import configure_process
from edge.formats.images import read_single_page
from engines.calibrators.simulated_line import calibrate_line
from engines.checks.region_cache import REGION_CACHE
from engines.imaging.raster import Raster
from engines.inspector import Inspector
from engines.preprocessing.reference import prepare_page
from engines.runtime import open_runtime
from engines.settings import Handling, Sensitivity
from engines.variable_settings import BarcodeSettings
from simulator.documents import Barcode, Document, Photograph
from simulator.graphics import draw_procedural_image
from simulator.line import Line
from simulator.statements import A4_SIZE_MM, compose_statement, compose_text_page

DPI = 300
A4_SIZE_PX = (2480, 3508)
SPOT_COUNT = 5000
SPOT_MARGIN_PX = 400


class Case(NamedTuple):
    name: str
    document: Document
    scan: Raster
    calibration: Calibration


def compose_barcode_page() -> Document:
    """Return a page of 100 linear and 100 matrix codes."""
    codes = []
    for index in range(100):
        left, top, text = 8 + 49 * (index % 4), 6 + 11.4 * (index // 4), f"{7919 * index:08}"
        codes.append(Barcode((left, top, 28.6, 8), text, "Code128"))
        codes.append(Barcode((left + 34, top, 8.4, 8.4), text, ("QRCode", "DataMatrix")[index % 2]))
    return Document(A4_SIZE_MM, barcodes=tuple(codes))


def generate_cases() -> Iterator[Case]:
    rng = np.random.default_rng(0)
    line = Line.draw(rng, DPI)
    calibration = calibrate_line(line, A4_SIZE_PX)
    statement = compose_statement(rng)
    letter = replace(statement, size_mm=A4_SIZE_MM, runs=statement.runs + compose_text_page(rng).runs[30:])
    photograph = Photograph((0, 0, *A4_SIZE_MM), draw_procedural_image(rng, (1240, 1754)))
    for name, document in {
        "7 pt text": compose_text_page(rng, size_pt=7),
        "Full-bleed image": Document(A4_SIZE_MM, photographs=(photograph,)),
        "200 graded barcodes": compose_barcode_page(),
        "Letter": letter,
    }.items():
        scan = line.run(document.rasterise(DPI), rng).scan
        yield Case(name, document, Raster(scan, DPI), calibration)

    spotted_scan = scan.copy()
    centres = rng.integers(SPOT_MARGIN_PX, np.subtract(scan.shape[1::-1], SPOT_MARGIN_PX), (SPOT_COUNT, 2))
    for centre in centres.tolist():
        cv2.circle(spotted_scan, centre, int(rng.integers(3, 8)), (40, 30, 50), -1)
    yield Case(f"Letter with {SPOT_COUNT:,} spots", letter, Raster(spotted_scan, DPI), calibration)

    # Enlarged, since simulating a sheet at 600 dpi takes several gigabytes.
    flat_field = estimate_flat_field(
        line.scan_dark(A4_SIZE_PX).repeat(2, 1), line.scan_white(A4_SIZE_PX).repeat(2, 1)
    )
    enlarged_scan = Raster(cv2.resize(scan, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC), 2 * DPI)
    yield Case("Letter at 600 dpi", letter, enlarged_scan, replace(calibration, flat_field=flat_field))


def measure_case(case: Case, pdf_path: Path) -> str:
    """Return the row of `case`. The page is prepared again with its barcode searches cached."""
    pdf_path.write_bytes(case.document.write_pdf())
    inspector = Inspector(
        open_runtime("onnxruntime", threads=1),
        case.calibration,
        Sensitivity(),
        Handling(),
        thread_count=1,
        barcode_settings=BarcodeSettings(min_grade=0.5),
    )
    # The first run is a warm-up.
    for _ in range(2):
        REGION_CACHE.clear()
        times_s = [time.process_time()]
        page = read_single_page(pdf_path, case.scan.dpi)
        times_s.append(time.process_time())
        for _ in range(2):
            prepared = prepare_page(page, case.calibration, Sensitivity())
            times_s.append(time.process_time())
        reason = inspector.inspect(prepared, case.scan).reason
        times_s.append(time.process_time())
    cells = (f"{1000 * duration_s:,.0f}" for duration_s in np.diff(times_s))
    return f"| {case.name} | {' | '.join(cells)} | {reason.value} |"


def main() -> None:
    configure_process()
    cv2.setNumThreads(1)
    threadpool_limits(1)
    print("| CPU ms | Rasterising | Preparation | Cached | Inspection | Reason |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for case in generate_cases():
            print(measure_case(case, Path(directory, "page.pdf")), flush=True)


if __name__ == "__main__":
    main()
