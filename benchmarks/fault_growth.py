"""Grow each kind of fault from one instance to the whole sheet, and tabulate the sheets that are rejected.

Exits 1 if a larger fault passes where a smaller one on the same page is rejected.
"""

import argparse
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np

from edge.formats.images import read_single_page
from engines.calibrators.simulated_line import calibrate_line
from engines.imaging.raster import MM_PER_INCH, Raster
from engines.inspector import Inspector
from engines.preprocessing.reference import prepare_page
from engines.results import InspectionResult
from engines.runtime import open_runtime
from engines.settings import Handling, Sensitivity
from simulator.document_faults import FAULT_NAMES, FaultySheet, grow_fault
from simulator.line import Line
from simulator.statements import STATEMENT_SIZE_MM, compose_gallery, compose_statement


class DocumentLine:
    """A calibrated simulated line that prints A6 documents, and inspects them against their PDFs."""

    def __init__(self, seed: int, dpi: float):
        self.line = Line.draw(seed, dpi)
        width_px, height_px = (round(side * dpi / MM_PER_INCH) for side in STATEMENT_SIZE_MM)
        self.calibration = calibrate_line(self.line, (width_px, height_px))
        self._runtime = open_runtime("onnxruntime")

    def inspect(
        self, sheet: FaultySheet, seed: int = 0, sensitivity: Sensitivity | None = None
    ) -> InspectionResult:
        sensitivity = sensitivity or Sensitivity()
        with tempfile.NamedTemporaryFile(suffix=".pdf") as file:
            Path(file.name).write_bytes(sheet.reference.write_pdf())
            page = read_single_page(Path(file.name), self.line.dpi)
        scan = sheet.line.run(sheet.printed.rasterise(self.line.dpi), np.random.default_rng(seed)).scan
        inspector = Inspector(self._runtime, self.calibration, sensitivity, Handling())
        return inspector.inspect(
            prepare_page(page, self.calibration, sensitivity), Raster(scan, self.line.dpi)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=6, help="simulated lines, each with its own pages")
    parser.add_argument("--dpi", type=float, default=300)
    parser.add_argument("--seed", type=int, default=100, help="of the first line")
    options = parser.parse_args()
    rejected: dict[str, list[list[bool]]] = {name: [] for name in FAULT_NAMES}
    good_verdicts = []
    for seed in range(options.seed, options.seed + options.lines):
        harness = DocumentLine(seed, options.dpi)
        for compose in (compose_statement, compose_gallery):
            document = compose(np.random.default_rng(seed))
            good_verdicts.append(harness.inspect(FaultySheet(document, document, harness.line), seed).passed)
        for name in FAULT_NAMES:
            sheets = grow_fault(name, harness.line, seed)
            rejected[name].append([not harness.inspect(sheet, seed).passed for sheet in sheets])
    print(
        f"Sheets rejected, of {options.lines}, at {options.dpi:g} dpi. A plate is 0.5, 1, 2 and 4 mm out.\n"
    )
    print("| Fault | One instance | A quarter | Half | All |\n|---|---|---|---|---|")
    for name, rows in rejected.items():
        print(f"| {name} | {' | '.join(map(str, np.sum(rows, 0)))} |")
    inversions = sum(
        smaller and not larger
        for rows in rejected.values()
        for row in rows
        for smaller, larger in pairwise(row)
    )
    print(f"\nLarger faults that passed after a smaller one was rejected: {inversions}")
    print(f"Good sheets that passed: {sum(good_verdicts)} of {len(good_verdicts)}")
    sys.exit(inversions > 0)


if __name__ == "__main__":
    main()
