"""Offline inspection with a recipe, for `inspect --recipe`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from calibration.errors import InputError
from edge.formats.document_cache import DocumentCache
from edge.formats.images import list_images, read_page
from edge.jobs.layout_plan import LayoutPlan, validate_patch_targets
from edge.jobs.page_index import compute_page_descriptor
from edge.jobs.recipe import Recipe
from edge.jobs.reference_source import apply_underlay, load_calibration
from edge.journal.jobs import get_page_number
from edge.journal.layout_items import ItemRecord
from edge.offline.batch import BatchInspector, is_pdf, prefix_errors_with_path
from edge.offline.pairing import ScanPairing, list_file_pages
from edge.reports.serials import SerialAudit, audit_records
from engines.checks.field_comparison import list_barcode_values
from engines.imaging.raster import Raster, convert_to_rgb
from engines.inspector import InspectionDetails, Inspector
from engines.preprocessing.reference import PreparedReference, prepare_page
from engines.results import InspectionResult
from engines.runtime.base import Runtime
from engines.settings import Handling


def get_page_slice(recipe: Recipe) -> slice:
    """Return the pages of a document that the recipe's `side` inspects."""
    if recipe.side in ("front", "back"):
        return slice(get_page_number(0, recipe.side) - 1, None, 2)
    return slice(None)


class RecipeBatch(BatchInspector):
    """`reference` is a file or a directory, with the pages in print order."""

    def __init__(self, recipe: Recipe, reference: Path, **options: Any) -> None:
        super().__init__(**options)
        validate_patch_targets(recipe, self.calibration)
        self._recipe = recipe
        self.documents = DocumentCache(recipe.non_printing)
        files = list_images(reference) if reference.is_dir() else [reference]
        pages = (
            [page for file in files for page in list_file_pages(file)] if recipe.data or recipe.side else []
        )
        first_page_index = get_page_number(0, recipe.side) - 1
        # By (file, page index). With `side: both`, it has only the fronts.
        self._sheet_indices = {
            (page.file, page.page_index): index
            for index, page in enumerate(pages[first_page_index :: 2 if recipe.side else 1])
        }
        if recipe.side and not self._sheet_indices:
            raise InputError(
                f"{reference}: it has no page for the recipe's `side: {recipe.side}`. Remove that key."
            )
        self._plan = LayoutPlan(recipe, reference, first_page_index) if recipe.has_layout_items else None
        self._back_batch = self._create_back_batch(reference, options) if recipe.side == "both" else None
        self._scan_indices: dict[str, int] = {}
        self._records: list[ItemRecord] = []
        self._passed_data_indices: set[int] = set()
        self._get_recipe_page = lru_cache(maxsize=2)(self._load_recipe_page)

    def _create_back_batch(self, reference: Path, options: dict[str, Any]) -> "RecipeBatch":
        """The backs have the keys of the recipe's `back`, and no layout items."""
        back = self._recipe.back
        shared_keys = ("orientation", "scale_tolerance_percent", "trimmed", "non_printing", "barcodes")
        recipe = Recipe(underlay=back.underlay, **{key: getattr(self._recipe, key) for key in shared_keys})
        back_options = {
            "calibration": load_calibration(back.calibration) or self.calibration,
            "sensitivity": back.derive_sensitivity(self.sensitivity),
        }
        batch = RecipeBatch(recipe, reference, **options | back_options)
        batch.documents = self.documents
        return batch

    def build_inspector(self, runtime: Runtime, thread_count: int) -> Inspector:
        if self._back_batch:
            self._back_inspector = self._back_batch.build_inspector(runtime, thread_count)
        recipe = self._recipe
        handling = Handling(
            framing="auto",
            orientation=recipe.orientation,
            scale_tolerance_percent=recipe.scale_tolerance_percent,
        )
        return Inspector(
            runtime,
            self.calibration,
            self.sensitivity,
            handling,
            self.models,
            None,
            thread_count,
            recipe.barcodes,
        )

    def run(self, pairings: Sequence[ScanPairing]) -> Iterator[InspectionDetails]:
        sheet_pairings = [pairing for pairing in pairings if not self._is_other_side(pairing)]
        self._scan_indices = {pairing.name: index for index, pairing in enumerate(sheet_pairings)}
        for details, pairing in zip(super().run(pairings), pairings, strict=True):
            inspection = self._reject_duplicates(details.inspection)
            self._records += [
                ItemRecord(
                    pairing.name, None, item.row, item.column, item.reason.value, item.passed, item.serial,
                    item.read_serial, item.data_index
                )
                for item in inspection.items
            ]  # fmt: skip
            yield replace(details, inspection=inspection)

    def audit_serials(self) -> SerialAudit:
        """Return the duplicates and gaps among the scans of `run`."""
        data = self._plan and self._plan.data
        return audit_records(self._records, data.serials if data else ())

    def _reject_duplicates(self, inspection: InspectionResult) -> InspectionResult:
        """Reject each item whose data row has passed on an earlier sheet that passed."""
        passed_indices = self._passed_data_indices
        inspection = inspection.reject_duplicates(lambda item: item.data_index in passed_indices)
        if inspection.passed:
            passed_indices |= {item.data_index for item in inspection.items if item.data_index is not None}
        return inspection

    def _is_other_side(self, pairing: ScanPairing) -> bool:
        """Whether the page is on the side that `side` omits or, with `side: both`, is a back."""
        keys = [(file, pairing.page_index) for file in pairing.pages]
        return bool(self._recipe.side) and not any(key in self._sheet_indices for key in keys)

    def _select_data_page(self, pairing: ScanPairing, scan: Raster) -> int:
        """Return the index of the scan's pageful of data rows."""
        plan = self._plan
        if plan is None or plan.data is None:
            return 0
        if len(self._sheet_indices) > 1 or plan.data_page_count == 1:
            return self._sheet_indices[pairing.pages[0], pairing.page_index]
        # All scans have one page, so most of the barcodes decide, and without any the order of the scans.
        indices = plan.data.indices_by_serial
        votes = Counter(
            indices[value] // plan.items_per_page
            for _, text in sorted(compute_page_descriptor(scan.pixels).codes)
            for value in list_barcode_values(text)
            if value in indices
        )
        scan_index = min(self._scan_indices[pairing.name], plan.data_page_count - 1)
        return max([scan_index, *votes], key=votes.__getitem__)

    def _load_recipe_page(
        self, file: Path, index: int, dpi: float | None, data_page: int, runtime: Runtime
    ) -> tuple[Raster, PreparedReference]:
        recipe = self._recipe
        page = self.documents.read_page(file, index, dpi, recipe.trimmed)
        if recipe.underlay:
            underlay = convert_to_rgb(read_page(recipe.underlay, 0, page.dpi))
            page = apply_underlay(page, underlay, recipe.underlay, file.name)
        with prefix_errors_with_path(file):
            page = self._plan.lay_out_page(page, data_page) if self._plan else page
            return page, prepare_page(page, self.calibration, self.sensitivity, self._zone_mask, runtime)

    def _inspect_scan(
        self, inspector: Inspector, pairing: ScanPairing, scan: Raster
    ) -> tuple[Raster, InspectionDetails]:
        page_file = pairing.pages[0]
        if self._is_other_side(pairing):
            if self._back_batch:
                return self._back_batch._inspect_scan(self._back_inspector, pairing, scan)
            raise InputError(
                f"{page_file}: the recipe's `side: {self._recipe.side}` omits this page. Use `side: both`."
            )
        page, prepared = self._get_recipe_page(
            page_file,
            pairing.page_index,
            scan.dpi if is_pdf(page_file) else self.dpi,
            self._select_data_page(pairing, scan),
            inspector.aligner.runtime,
        )
        with prefix_errors_with_path(pairing.scan):
            return page, inspector.inspect_with_details(prepared, scan)
