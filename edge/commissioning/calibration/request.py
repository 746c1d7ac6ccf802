"""The inputs of a `calibrate` command: the calibration file, an optional line, and the scans."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any

from calibration.errors import InputError
from calibration.linearity import DEFAULT_DENSITIES
from calibration.targets import GRID_PITCH_MM
from calibration.versions import CalibrationHistory
from edge.commissioning.calibration.paper_profiles import is_line_calibration, propagate_scanner_calibration
from edge.commissioning.calibration.routines import SCANNER_ROUTINES, CalibrationSession, NamedScan
from edge.config import DaemonConfig, load_config
from edge.formats.images import list_images, read_scan
from edge.progress import track_progress
from edge.scanners.base import Side
from engines.imaging.raster import Raster

if TYPE_CHECKING:
    from edge.commissioning.calibration.wizard import CalibrationWizard


def load_history(
    config_path: Path | None, calibration_path: Path | None, side: Side = "front"
) -> tuple[DaemonConfig | None, CalibrationHistory]:
    """Return the configuration, and the history of `calibration_path` or of the configured calibration."""
    config = load_config(config_path).select_side(side) if config_path else None
    if calibration_path := calibration_path or (config.calibration if config else None):
        return config, CalibrationHistory(calibration_path)
    if config:
        raise InputError(
            f"{config_path}: {config.key_prefix}calibration: missing. Set it to the calibration file's path."
        )
    raise InputError("no calibration file was given. Give `--calibration FILE` or `--config FILE`.")


def parse_densities(text: str | None) -> tuple[float, ...]:
    if text is None:
        return DEFAULT_DENSITIES
    tokens = re.split(r"[,;\s]+", text.strip(" ,;"))
    has_duplicates = len(set(tokens)) < len(tokens)
    if has_duplicates or not all(re.fullmatch(r"[0-3]?\.\d+|[0-3]", token) for token in tokens):
        raise InputError(
            f"`--densities` must list each step's distinct density, such as 0.05,0.2,0.35, got {text!r}."
        )
    return tuple(map(float, tokens))


def validate_pitch(pitch_mm: tuple[float, float] | None) -> tuple[float, float] | None:
    if pitch_mm and not all(0.8 < mm / GRID_PITCH_MM < 1.2 for mm in pitch_mm):
        raise InputError(
            f"`--pitch-mm` must be within 20% of the grid's {GRID_PITCH_MM} mm, got {pitch_mm[0]:g} and "
            f"{pitch_mm[1]:g}. Measure over many squares, and divide by their number."
        )
    return pitch_mm


class CalibrationRequest:
    def __init__(
        self,
        config_path: Path | None,
        calibration_path: Path | None,
        side: Side = "front",
        new_scanner: bool = False,
        dpi: float | None = None,
        runtime: Enum | None = None,
    ) -> None:
        config, history = load_history(config_path, calibration_path, side)
        self.config = config
        directory = history.path.absolute().parent
        if not directory.is_dir() or not os.access(directory, os.W_OK):
            raise InputError(f"{history.path} can't be written. Choose another directory, or another user.")
        self.dpi = dpi or (config.scanner.dpi if config else None)
        self.session = CalibrationSession(
            history.path, runtime.value if runtime else config.engines.runtime if config else "auto"
        )
        # A new paper calibration starts from the line's scanner data.
        if (
            config
            and config.calibration
            and not history.path.exists()
            and not is_line_calibration(config, history.path)
        ):
            self.session.copy_scanner_calibration(CalibrationHistory(config.calibration))
        if new_scanner:
            self.session.clear_scanner_calibration()

    def load_scan(self, path: Path) -> NamedScan:
        return NamedScan(str(path), read_scan(path, self.dpi))

    def load_scans(self, path: Path) -> Iterator[NamedScan]:
        if not (files := list_images(path) if path.is_dir() else [path]):
            raise InputError(f"{path}: the directory contains no scans. Check the path.")
        return map(self.load_scan, track_progress(files, len(files), "Measuring"))

    def load_pairs(self, reference: Path, scans: Path) -> Iterator[tuple[Raster, NamedScan]]:
        from edge.offline.batch import read_pair
        from edge.offline.pairing import pair_scans_with_pages

        pairings = pair_scans_with_pages(reference, scans)
        for pairing in track_progress(pairings, len(pairings), "Measuring"):
            if len(pairing.pages) != 1:
                raise InputError(
                    f"{pairing.scan}: expected exactly one page with the same stem in {reference}."
                )
            page, scan = read_pair(pairing.pages[0], pairing.scan, self.dpi)
            yield page, NamedScan(str(pairing.scan), scan)

    def open_wizard(
        self, file_options: str = "", **target_options: Any
    ) -> AbstractContextManager["CalibrationWizard"]:
        """Open the line's scanner. `file_options` names the alternative options, for the error message."""
        from edge.commissioning.calibration.wizard import TargetOptions, open_line_wizard

        if self.config is None:
            raise InputError(f"no scans were given. Give {file_options}, or --config to use the scanner.")
        return open_line_wizard(self.config, self.session, TargetOptions(**target_options))

    def commit(self) -> None:
        """Save a new version if anything was measured, and update the paper calibrations."""
        if not self.session.measurements:
            print("Nothing was measured, so nothing has changed.")
            return
        self.session.save_version()
        if self.session.measurements.keys() & set(SCANNER_ROUTINES):
            propagate_scanner_calibration(self.config, self.session.history)
        if self.config:
            print("The daemon loads it when it next starts or opens a job.")
