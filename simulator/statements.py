"""Account statements, galleries and pages of body text, as vector documents."""

import string
from dataclasses import replace

import numpy as np

from simulator import graphics, text
from simulator.documents import Barcode, Document, Panel, Photograph, TextRun, measure_width_mm
from simulator.pages import WHITE
from simulator.random_fields import MM_PER_INCH, Rng

DEFAULT_FONT = "Vera.ttf"
STATEMENT_SIZE_MM = (105.0, 148.0)
A4_SIZE_MM = (210.0, 297.0)
BRAND_COLOURS = ((200, 30, 40), (20, 90, 170), (20, 120, 80), (110, 40, 140), (0, 130, 150), (170, 70, 20))
TINT_COLOUR = (228, 228, 228)
HAIRLINE_MM = 0.5 * MM_PER_INCH / 72
TABLE_ROW_COUNT = 12
TABLE_SIZES_PT = (7, 8, 10)


def compose_statement(rng: Rng, font: str = DEFAULT_FONT) -> Document:
    """Return an A6 statement with type of 6 to 14 pt, brand panels, rules, a photograph and two barcodes."""
    brand_colour = BRAND_COLOURS[rng.integers(len(BRAND_COLOURS))]
    panels = [Panel((7 + 19 * index, 7, 18, 18), brand_colour) for index in range(3)]
    runs = [
        fit_run(TextRun(text.generate_prose(rng, 12).title(), 8, 14, 14, font, WHITE), 24),
        TextRun(text.generate_amount(rng), 46, 22, 9, font, WHITE),
        TextRun(text.generate_prose(rng, 16).title(), 7, 32, 10, font),
        TextRun(text.generate_prose(rng, 18).title(), 7, 37, 10, font, brand_colour),
    ]
    rules = []
    for row in range(TABLE_ROW_COUNT):
        top_mm = 44 + 5.5 * row
        description = TextRun(text.generate_prose(rng, 26), 8, top_mm + 3.7, TABLE_SIZES_PT[row % 3], font)
        amount = replace(description, text="-" * int(rng.integers(2)) + text.generate_amount(rng), left_mm=78)
        runs += [fit_run(description, 70), amount]
        rules.append(Panel((7, top_mm + 5.3, 91, HAIRLINE_MM)))
        if row % 4 == 0:
            panels.append(Panel((7, top_mm, 91, 5.3), TINT_COLOUR))
    runs += [
        fit_run(TextRun(text.generate_prose(rng, 90), 7, top_mm, 6, font), 98) for top_mm in (114, 117, 120)
    ]
    account = text.pick_characters(rng, string.digits, 10)
    return Document(
        STATEMENT_SIZE_MM,
        panels=tuple(panels),
        rules=tuple(rules),
        photographs=(Photograph((67, 7, 31, 31), graphics.draw_procedural_image(rng, (240, 240))),),
        runs=tuple(runs),
        barcodes=(Barcode((10, 127, 36, 12), account), Barcode((82, 126, 14, 14), account, "QRCode")),
    )


def compose_gallery(rng: Rng, font: str = DEFAULT_FONT) -> Document:
    """Return an A6 page of twelve captioned photographs."""
    corners_mm = [(7 + 31 * column, 7 + 34 * row) for row in range(4) for column in range(3)]
    return Document(
        STATEMENT_SIZE_MM,
        photographs=tuple(
            Photograph((left, top, 28, 26), graphics.draw_procedural_image(rng, (210, 195)))
            for left, top in corners_mm
        ),
        runs=tuple(
            fit_run(TextRun(text.generate_prose(rng, 20), left, top + 30, 8, font), left + 28)
            for left, top in corners_mm
        ),
    )


def compose_text_page(
    rng: Rng, font: str = DEFAULT_FONT, size_mm: tuple[float, float] = A4_SIZE_MM, size_pt: float = 10
) -> Document:
    """Return a page that is filled with body text, inside margins of 20 mm."""
    margin_mm = 20
    em_mm = size_pt * MM_PER_INCH / 72
    character_count = round(3 * size_mm[0] / em_mm)
    lines = (
        TextRun(text.generate_prose(rng, character_count), margin_mm, baseline_mm, size_pt, font)
        for baseline_mm in np.arange(margin_mm, size_mm[1] - margin_mm, 1.3 * em_mm).tolist()
    )
    return Document(size_mm, runs=tuple(fit_run(line, size_mm[0] - margin_mm) for line in lines))


def fit_run(run: TextRun, right_mm: float) -> TextRun:
    """Truncate `run` so that it ends before `right_mm`."""
    while run.left_mm + measure_width_mm(run) > right_mm:
        run = replace(run, text=run.text[:-1])
    return run
