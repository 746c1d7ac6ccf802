"""Faults that grow from one instance to the whole sheet."""

import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from simulator import graphics, text
from simulator.documents import Document, Panel, Photograph, TextRun
from simulator.line import Line
from simulator.random_fields import Rng
from simulator.statements import HAIRLINE_MM, compose_gallery, compose_statement

Item = TypeVar("Item")
# The fraction of a page's instances that each step changes; 0 stands for a single instance.
FRACTIONS = (0.0, 0.25, 0.5, 1.0)
PLATE_OFFSETS_MM = (0.5, 1.0, 2.0, 4.0)
SUBSTITUTE_FONT = "VeraIt.ttf"


@dataclass(frozen=True)
class FaultySheet:
    """`printed` on `line` is a faulty print of `reference`."""

    reference: Document
    printed: Document
    line: Line


def change_items(
    items: Sequence[Item], fraction: float, rng: Rng, change: Callable[[Item], Item | None]
) -> tuple[Item, ...]:
    """Change `fraction` of `items`, and at least one. For one seed, a larger fraction adds to a smaller."""
    changed = list[Item | None](items)
    for index in rng.permutation(len(items))[: max(1, round(fraction * len(items)))].tolist():
        changed[index] = change(items[index])
    return tuple(item for item in changed if item is not None)


def replace_text(document: Document, fraction: float, rng: Rng) -> Document:
    def change(run: TextRun) -> TextRun:
        alphabets = (
            string.digits if old.isdigit() else string.ascii_lowercase * old.islower() for old in run.text
        )
        characters = (
            text.pick_characters(rng, alphabet.replace(old, ""), 1) if alphabet else old
            for old, alphabet in zip(run.text, alphabets, strict=True)
        )
        return replace(run, text="".join(characters))

    return replace(document, runs=change_items(document.runs, fraction, rng, change))


def remove_text_layer(document: Document, fraction: float, rng: Rng) -> Document:
    return replace(document, runs=change_items(document.runs, fraction, rng, lambda _: None))


def substitute_font(document: Document, fraction: float, rng: Rng) -> Document:
    runs = change_items(document.runs, fraction, rng, lambda run: replace(run, font=SUBSTITUTE_FONT))
    return replace(document, runs=runs)


def recolour_text(document: Document, fraction: float, rng: Rng) -> Document:
    runs = change_items(document.runs, fraction, rng, lambda run: replace(run, colour=(220, 60, 130)))
    return replace(document, runs=runs)


def remove_rules(document: Document, fraction: float, rng: Rng) -> Document:
    return replace(document, rules=change_items(document.rules, fraction, rng, lambda _: None))


def add_rules(document: Document, fraction: float, rng: Rng) -> Document:
    candidates = [Panel((52 + 2 * index, 125, HAIRLINE_MM, 16)) for index in range(12)]
    omitted = change_items(candidates, fraction, rng, lambda _: None)
    return replace(document, rules=(*document.rules, *(rule for rule in candidates if rule not in omitted)))


def recolour_panels(document: Document, fraction: float, rng: Rng) -> Document:
    def change(panel: Panel) -> Panel:
        red, green, blue = panel.colour
        return replace(panel, colour=(red, (green + 45) if green < 200 else (green - 45), blue))

    return replace(document, panels=change_items(document.panels, fraction, rng, change))


def swap_photographs(document: Document, fraction: float, rng: Rng) -> Document:
    def change(photograph: Photograph) -> Photograph:
        return replace(photograph, pixels=graphics.draw_procedural_image(rng, photograph.pixels.shape[1::-1]))

    return replace(document, photographs=change_items(document.photographs, fraction, rng, change))


def mirror_photographs(document: Document, fraction: float, rng: Rng) -> Document:
    def change(photograph: Photograph) -> Photograph:
        return replace(photograph, pixels=photograph.pixels[:, ::-1])

    return replace(document, photographs=change_items(document.photographs, fraction, rng, change))


DOCUMENT_FAULTS = {
    "replaced text": (compose_statement, replace_text),
    "missing layer": (compose_statement, remove_text_layer),
    "substituted font": (compose_statement, substitute_font),
    "recoloured text": (compose_statement, recolour_text),
    "missing rules": (compose_statement, remove_rules),
    "added rules": (compose_statement, add_rules),
    "recoloured panels": (compose_statement, recolour_panels),
    "swapped photographs": (compose_gallery, swap_photographs),
    "mirrored photographs": (compose_gallery, mirror_photographs),
}
SHIFTED_PLATE = "shifted plate"
FAULT_NAMES = (*DOCUMENT_FAULTS, SHIFTED_PLATE)


def grow_fault(name: str, line: Line, seed: int) -> list[FaultySheet]:
    """Return one page with the fault `name` at each of `FRACTIONS`, or of `PLATE_OFFSETS_MM`."""
    rng = np.random.default_rng(seed)
    if name != SHIFTED_PLATE:
        compose, apply_fault = DOCUMENT_FAULTS[name]
        reference = compose(rng)
        return [
            FaultySheet(reference, apply_fault(reference, fraction, np.random.default_rng([seed, 1])), line)
            for fraction in FRACTIONS
        ]
    reference = compose_statement(rng)
    plate = rng.integers(4)
    angle = rng.uniform(0, 2 * np.pi)
    sheets = []
    for distance_mm in PLATE_OFFSETS_MM:
        offset = (distance_mm * np.cos(angle), distance_mm * np.sin(angle))
        offsets = tuple(offset if index == plate else (0.0, 0.0) for index in range(4))
        press = replace(line.press, max_register_mm=0.0, plate_offsets_mm=offsets)
        sheets.append(FaultySheet(reference, reference, replace(line, press=press)))
    return sheets
