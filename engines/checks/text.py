"""The text check: each glyph of the scan against the same glyph of the reference."""

import re
from dataclasses import dataclass

import numpy as np

from engines.checks.base import CheckInput, CheckResult, Violation, find_regions
from engines.checks.features import ReferenceFeatures
from engines.checks.glyph_boxes import MIN_EM_SCAN_PX
from engines.checks.glyph_comparison import GlyphComparison, StyleSamples
from engines.checks.glyph_tiles import TILE_SHAPE, GlyphTiles
from engines.checks.substituted_fonts import UNKNOWN_SYMBOLS, match_characters
from engines.imaging.raster import MM_PER_INCH

POINTS_PER_INCH = 72
# A glyph's residual over its contrast may be BASE_LIMIT plus NOISE_FACTOR times its style's median,
# and never more than MAX_LIMIT, however much of the text is wrong.
BASE_LIMIT = 0.2
NOISE_FACTOR = 1.5
MAX_LIMIT = 0.7
# A style whose median is over this is not noisy but wrong, as in another font. Its limit is then this median.
MAX_NOISE = 0.23
MIN_NOISE_TILE_COUNT = 30
BILEVEL_NOISE_FACTOR = 1.5
# A black-and-white scanner may turn type of less contrast black, white or speckled.
MIN_BILEVEL_CONTRAST_LEVELS = 215
SUBSTITUTED_FONT_FACTOR = 1.8
# Arial, Times New Roman or Liberation Mono, which presses print for the standard fonts, has another design
# of each of these, and a wider "@" and "1", which reach into their neighbours' tiles.
REDESIGNED_CHARACTERS = re.compile(r"[01FGJLQRWZlr]|.(?=@)|(?<=@).|[.,](?=1)|(?<=1)[.,]")
# Multiplies their limit, and MAX_NOISE for every substituted font.
REDESIGNED_FACTOR = 1.2
MAX_REDESIGNED_LIMIT = 0.9
# The guards of these may overlap a symbol whose outline is unknown.
SYMBOL_NEIGHBOURS = re.compile(rf"\S(?= {UNKNOWN_SYMBOLS.pattern})|(?<={UNKNOWN_SYMBOLS.pattern} )\S")
# The limit rises for type with fewer scan pixels per em, where one pixel's error counts for more.
FINE_EM_SCAN_PX = 26
# It also rises for a style with few connected components, which may be parts of a drawing.
RARE_STYLE_COUNT = 4
# And for a coarse page, whose stems and cap heights are snapped to its pixels.
SNAPPING_FACTOR = 1.15
# A point or a comma has less contrast than its style's letters, but the same noise.
MIN_CONTRAST_FRACTION = 0.8
MIN_INK_FRACTION = 0.35
# A mark that is expected to be fainter than this, beside its style, may be lost in noise.
MIN_GLYPH_CONTRAST_FRACTION = 0.25
# Tiles whose screening residual is under this fraction of their limit pass without the full fit.
SCREENING_FRACTION = 0.85
# A grey scanner, or a colour table, may leave a coloured ink with too little contrast, in linear light.
MIN_EXPECTED_CONTRAST = 0.08
# The physical range of a style's fitted gain: with less of its expected contrast, it was not printed.
MIN_STYLE_CONTRAST_FRACTION = 0.15
# Ink spread nearly fills thin light type on a dark ground.
MIN_REVERSED_CONTRAST_FRACTION = 0.05
# Residuals are measured against no less than this fraction of the expected contrast.
MIN_SCALE_FRACTION = 0.5
CHUNK_TILE_COUNT = 256
MAX_FAILED_TILE_COUNT = 400
WORD_CELL_MM = 1.0
MAX_EXPECTED_LENGTH = 80


@dataclass(frozen=True)
class StyleLimits:
    """An entry for each tile, from the sampled tiles of its style."""

    contrasts: np.ndarray
    limits: np.ndarray
    # False where the ink's expected contrast is too low for the scanner.
    visible: np.ndarray
    # False where the measured contrast is far below the expected contrast.
    printed: np.ndarray


def describe_small_type(features: ReferenceFeatures, scan_scale: float, scan_px_per_mm: float) -> str:
    """Return a notice if some type is too small for a scan of `scan_scale` pixels per page pixel."""
    tiles = features.glyph_tiles
    em_px = np.inf if tiles is None else float(tiles.glyphs.em_px.min()) * scan_scale
    if em_px >= MIN_EM_SCAN_PX:
        return ""
    # Resolutions are rounded, so that the sheets of a job give the same notice.
    scan_dpi = 25 * max(1, round(scan_px_per_mm * MM_PER_INCH / 25))
    min_size_pt = MIN_EM_SCAN_PX / scan_dpi * POINTS_PER_INCH
    required_dpi = 100 * np.ceil(scan_dpi * MIN_EM_SCAN_PX / em_px / 100)
    return (
        f"type under {min_size_pt:.1f} pt is too small for this scan, so one wrong character in it may pass: "
        f"scan at {required_dpi:.0f} dpi or more"
    )


def describe_substituted_fonts(features: ReferenceFeatures) -> str:
    if not features.substituted_fonts:
        return ""
    return (
        f"the PDF does not embed {', '.join(features.substituted_fonts[:8])}, so that text is verified less "
        "strictly, and one wrong character may pass: export it with its fonts embedded"
    )


def get_tile_factors(pair: CheckInput, tiles: GlyphTiles) -> np.ndarray:
    """Return each tile's zone factor; infinite if it cannot be verified on this scan."""
    half_size = np.array(TILE_SHAPE[::-1]) / 2
    offsets = (
        np.array([(0, 0), (-1, -1), (1, -1), (1, 1), (-1, 1)])[:, None] * half_size * tiles.pitches[:, None]
    )
    points = pair.convert_to_working(tiles.centres + offsets)
    factors = pair.get_limit_factors(points)
    # A glyph near a label's cut edge is verified, although its tile's margin lies in the waste.
    verifiable = (np.isfinite(factors) | pair.is_waste(points)).all(0) & np.isfinite(factors[0])
    verifiable &= tiles.glyphs.em_px * pair.scan_scale >= MIN_EM_SCAN_PX
    verifiable &= ~find_substituted_tiles(pair.features, tiles, UNKNOWN_SYMBOLS)
    verifiable &= ~(tiles.guards & find_substituted_tiles(pair.features, tiles, SYMBOL_NEIGHBOURS))
    if pair.aligned.bilevel_grey_mask is not None:
        contrasts = np.abs(tiles.pixels).max((0, 1)) * ~tiles.guards
        glyph_counts = np.bincount(tiles.styles, ~tiles.guards).clip(1)
        style_contrasts = np.bincount(tiles.styles, contrasts) / glyph_counts
        verifiable &= style_contrasts[tiles.styles] >= MIN_BILEVEL_CONTRAST_LEVELS
    return np.where(verifiable, factors[0], np.inf)


def compute_style_medians(values: np.ndarray, sample_styles: np.ndarray, styles: np.ndarray) -> np.ndarray:
    """Return for each of `styles` the median of the `values` of that style. Both style arrays are sorted."""
    ranked = values[np.lexsort((values, sample_styles))]
    counts = np.bincount(sample_styles, minlength=styles[-1] + 1)
    middles = (2 * counts.cumsum() - counts - 1) // 2
    return ranked[middles.clip(0)][styles]


def fit_limits(pair: CheckInput, tiles: GlyphTiles, samples: StyleSamples, snapped: bool) -> StyleLimits:
    sample_styles = tiles.styles[samples.indices]
    contrasts = compute_style_medians(samples.contrasts, sample_styles, tiles.styles) + 1e-3
    ratios = samples.residuals / np.maximum(
        samples.contrasts, MIN_CONTRAST_FRACTION * contrasts[samples.indices]
    )
    noise = compute_style_medians(ratios, sample_styles, tiles.styles)
    style_counts = np.bincount(tiles.styles)[tiles.styles]
    factors = np.where(tiles.glyphs.substituted, SUBSTITUTED_FONT_FACTOR, 1.0)
    factors *= np.maximum(1, FINE_EM_SCAN_PX / (tiles.glyphs.em_px * pair.scan_scale))
    factors *= SNAPPING_FACTOR if snapped else 1
    factors *= 1 + (tiles.glyphs.offsets < 0) * RARE_STYLE_COUNT / style_counts
    bilevel = pair.aligned.bilevel_grey_mask is not None
    max_noise = MAX_NOISE * factors * (BILEVEL_NOISE_FACTOR if bilevel else 1)
    max_noise *= np.where(tiles.glyphs.substituted, REDESIGNED_FACTOR, 1)
    limits = (BASE_LIMIT + NOISE_FACTOR * np.minimum(noise, max_noise)) * factors
    limits = np.where((noise > max_noise) & (style_counts >= MIN_NOISE_TILE_COUNT), max_noise, limits)
    expected = compute_style_medians(samples.expected_contrasts, sample_styles, tiles.styles)
    is_reversed = np.bincount(sample_styles, samples.signed_inks, tiles.styles[-1] + 1)[tiles.styles] > 0
    min_fractions = np.where(is_reversed, MIN_REVERSED_CONTRAST_FRACTION, MIN_STYLE_CONTRAST_FRACTION)
    is_redesigned = find_substituted_tiles(pair.features, tiles, REDESIGNED_CHARACTERS) & ~tiles.guards
    redesigned_limits = np.minimum(REDESIGNED_FACTOR * limits, MAX_REDESIGNED_LIMIT)
    return StyleLimits(
        contrasts=np.maximum(contrasts, MIN_SCALE_FRACTION * expected),
        limits=np.where(is_redesigned, redesigned_limits, np.minimum(limits, MAX_LIMIT)),
        visible=expected >= MIN_EXPECTED_CONTRAST,
        printed=contrasts >= min_fractions * expected,
    )


def find_substituted_tiles(
    features: ReferenceFeatures, tiles: GlyphTiles, pattern: re.Pattern[str]
) -> np.ndarray:
    """Return a mask of the substituted characters that match `pattern`, and of their guards."""
    if not features.substituted_fonts:
        return np.zeros(len(tiles.guards), bool)
    return tiles.glyphs.substituted & match_characters(features.text, tiles.glyphs.offsets, pattern)


def split_into_chunks(indices: np.ndarray) -> list[np.ndarray]:
    return [indices[start : start + CHUNK_TILE_COUNT] for start in range(0, len(indices), CHUNK_TILE_COUNT)]


def get_expected_text(features: ReferenceFeatures, offsets: np.ndarray) -> str | None:
    """Return the words of the PDF's text that hold the characters at `offsets`."""
    words: dict[int, str] = {}
    for offset in np.unique(offsets[offsets >= 0]).tolist():
        start = features.text.rfind(" ", 0, offset) + 1
        words[start] = features.text[start : start + MAX_EXPECTED_LENGTH].partition(" ")[0]
    return " ".join(words.values())[:MAX_EXPECTED_LENGTH] or None


def group_failures(
    pair: CheckInput,
    tiles: GlyphTiles,
    failed: np.ndarray,
    values: np.ndarray,
    limits: np.ndarray,
    missing: np.ndarray,
) -> list[Violation]:
    """Return a violation for each group of neighbouring `failed` tiles. The arrays have an entry for each."""
    boxes = tiles.glyphs.boxes[failed] * np.tile(pair.page_to_working, 2)
    cell_boxes = (boxes / (WORD_CELL_MM * pair.aligned.px_per_mm)).clip(0).astype(int)
    cells = np.zeros(cell_boxes[:, :1:-1].max(0) + 1, bool)
    for left, top, right, bottom in cell_boxes.tolist():
        cells[top : bottom + 1, left : right + 1] = True
    violations = []
    for region in find_regions(cells, gap=1):
        members = np.flatnonzero(
            ((cell_boxes[:, :2] >= region.box[:2]) & (cell_boxes[:, :2] < region.box[2:])).all(1)
        )
        worst = members[(values / limits)[members].argmax()]
        box = np.concatenate([boxes[members, :2].min(0), boxes[members, 2:].max(0)])
        expected = get_expected_text(pair.features, tiles.glyphs.offsets[failed[members]])
        kind, problem = (
            ("missing_text", "lacks a character")
            if missing[members].all()
            else ("wrong_text", "differs from the page")
        )
        # The page's text stays out of `detail`, which reaches the system log.
        detail = f"text {problem}"
        violations.append(Violation(kind, box, float(values[worst]), float(limits[worst]), detail, expected))
    return sorted(violations, key=lambda violation: -violation.value / violation.limit)


def check_text(pair: CheckInput) -> CheckResult:
    tiles = pair.features.glyph_tiles
    descriptions = (
        describe_small_type(pair.features, pair.scan_scale, pair.scan_px_per_mm),
        describe_substituted_fonts(pair.features),
    )
    notices = tuple(filter(None, descriptions))
    if tiles is None:
        return CheckResult(notices=notices)
    factors = get_tile_factors(pair, tiles)
    glyph_indices = np.flatnonzero(np.isfinite(factors) & ~tiles.guards)
    if not len(glyph_indices):
        return CheckResult(measures={"verified_glyphs": 0}, notices=notices)
    verifiable = np.isfinite(factors) & np.isin(tiles.styles, tiles.styles[glyph_indices])
    comparison = GlyphComparison(pair, tiles, np.flatnonzero(verifiable))
    screened = np.zeros(len(factors))
    samples, screened[verifiable] = comparison.screen_tiles()
    style = fit_limits(pair, tiles, samples, comparison.snapped)
    limits = style.limits * factors
    verifiable &= style.visible
    measures: dict[str, float] = {"verified_glyphs": int(np.count_nonzero(verifiable & ~tiles.guards))}
    screened *= (verifiable & style.printed) / (MIN_CONTRAST_FRACTION * style.contrasts)
    suspects = np.flatnonzero(screened > SCREENING_FRACTION * limits)
    missing = verifiable & ~style.printed & ~tiles.guards
    values = missing.astype(float)
    for chunk in split_into_chunks(suspects):
        measured = comparison.measure_tiles(chunk)
        contrasts = np.maximum(measured.contrasts, MIN_CONTRAST_FRACTION * style.contrasts[chunk])
        missing[chunk] = (measured.ink_fractions < MIN_INK_FRACTION / factors[chunk]) & ~tiles.guards[chunk]
        missing[chunk] &= measured.contrasts > MIN_GLYPH_CONTRAST_FRACTION * style.contrasts[chunk]
        # An absent glyph leaves a residual of its whole contrast, which the bounded fit has partly absorbed.
        values[chunk] = np.maximum(
            measured.residuals / contrasts, missing[chunk] * (1 - measured.ink_fractions)
        )
        # With a layout, every item needs its own verdict.
        if (
            pair.aligned.page.layout is None
            and np.count_nonzero(missing | (values > limits)) > MAX_FAILED_TILE_COUNT
        ):
            break
    limits = np.where(missing, np.minimum(limits, 1 - MIN_INK_FRACTION / factors), limits)
    failed = np.flatnonzero(values > limits)
    measures["text_limit_percent"] = 100 * float((values / limits).max())
    violations = (
        group_failures(pair, tiles, failed, values[failed], limits[failed], missing[failed])
        if len(failed)
        else []
    )
    return CheckResult(violations, measures, notices)
