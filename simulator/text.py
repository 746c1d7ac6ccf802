"""Random text, typeset as separate glyphs so that a defect can later change any one of them."""

import string
from collections.abc import Iterable
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from simulator.random_fields import Box, Rng

FONT_DIRECTORY = Path("/usr/share/fonts")
NON_LATIN_NAME_PARTS = ("symbol", "d050000", "math", "emoji", "initials", "_i.", "_k.", "ocrbx", "ocrbe")
BUILT_IN_FONT = ""
CODE_CHARACTERS = string.ascii_uppercase + string.digits
LETTERS_BY_FREQUENCY = "eeeeeetttttaaaaoooiiinnnssshhrrrddllcumwfgypbvkjxqz"


class Glyph(NamedTuple):
    character: str
    font: str
    size_px: int
    x: int
    baseline: int
    colour: tuple[int, ...]
    # 1 widens the strokes by a pixel and -1 narrows them, as font hinting does.
    weight: int = 0

    @property
    def box(self) -> Box:
        coverage, left, top, _ = rasterise_glyph(self.font, self.size_px, self.character)
        x, y = self.x + left, self.baseline + top
        return x, y, x + coverage.shape[1], y + coverage.shape[0]


@cache
def list_system_fonts() -> tuple[str, ...]:
    """Return the paths of the installed Latin fonts, followed by `BUILT_IN_FONT`."""
    files = (file for file in FONT_DIRECTORY.rglob("*") if file.suffix in (".ttf", ".otf"))
    latin = sorted(
        str(file) for file in files if not any(word in file.name.lower() for word in NON_LATIN_NAME_PARTS)
    )
    return (*latin, BUILT_IN_FONT)


@lru_cache(maxsize=256)
def load_font(font: str, size_px: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    if font == BUILT_IN_FONT:
        return ImageFont.load_default(size_px)
    return ImageFont.truetype(font, size_px, layout_engine=ImageFont.Layout.BASIC)


@lru_cache(maxsize=300_000)
def rasterise_glyph(font: str, size_px: int, character: str) -> tuple[np.ndarray, int, int, float]:
    """Return a glyph's (height, width) uint8 coverage, its left and top offsets, and its advance, in px."""
    # Odd sizes are supersampled, as by a PDF renderer. Even sizes are hinted to the pixel grid.
    scale = 2 if size_px % 2 else 1
    typeface = load_font(font, size_px * scale)
    left, top, right, bottom = (int(edge) for edge in typeface.getbbox(character, anchor="ls"))
    left = left // scale * scale
    top = top // scale * scale
    image = Image.new("L", ((right - left) // scale * scale + scale, (bottom - top) // scale * scale + scale))
    ImageDraw.Draw(image).text((-left, -top), character, 255, typeface, anchor="ls")
    return np.asarray(image.reduce(scale)), left // scale, top // scale, typeface.getlength(character) / scale


def typeset_line(text: str, first: Glyph, right_px: int) -> list[Glyph]:
    """Typeset `text` in the style and from the position of `first`, truncated at `right_px`."""
    glyphs = []
    pen_x = float(first.x)
    for character in text:
        advance = rasterise_glyph(first.font, first.size_px, character)[3]
        if pen_x + advance > right_px:
            break
        if character != " ":
            glyphs.append(Glyph(character, first.font, first.size_px, round(pen_x), *first[4:]))
        pen_x += advance
    return glyphs


def render_glyphs(
    backdrop: np.ndarray, glyphs: Iterable[Glyph], origin: tuple[int, int] = (0, 0)
) -> np.ndarray:
    """Return a copy of the (height, width, 3) uint8 `backdrop` with `glyphs` drawn on it.

    `origin` is the (x, y) page position of the backdrop's top left corner.
    """
    height, width = backdrop.shape[:2]
    coverage = np.zeros((height, width), np.uint8)
    colour = np.zeros_like(backdrop)
    for glyph in glyphs:
        bitmap, left, top, _ = rasterise_glyph(glyph.font, glyph.size_px, glyph.character)
        if glyph.weight:
            bitmap = (np.maximum if glyph.weight > 0 else np.minimum)(bitmap, np.roll(bitmap, 1, 1))
        x, y = glyph.x + left - origin[0], glyph.baseline + top - origin[1]
        bitmap = bitmap[max(0, -y) : max(0, height - y), max(0, -x) : max(0, width - x)]
        region = np.s_[max(0, y) : max(0, y) + bitmap.shape[0], max(0, x) : max(0, x) + bitmap.shape[1]]
        np.maximum(coverage[region], bitmap, out=coverage[region])
        colour[region] = glyph.colour
    layers = (Image.fromarray(layer) for layer in (colour, backdrop, coverage))
    return np.array(Image.composite(*layers))


def pick_characters(rng: Rng, alphabet: str, count: int) -> str:
    return "".join(alphabet[index] for index in rng.integers(len(alphabet), size=count))


def generate_prose(rng: Rng, length: int) -> str:
    words = pick_characters(rng, LETTERS_BY_FREQUENCY + " " * 11, length).split()
    styles = rng.random(len(words))
    styled_words = (
        word.capitalize() if style < 0.15 else word + "." if style < 0.21 else word + "," * (style < 0.27)
        for word, style in zip(words, styles.tolist(), strict=True)
    )
    return " ".join(styled_words)


def generate_amount(rng: Rng) -> str:
    return f"{rng.uniform(0, 10 ** rng.integers(2, 5)):.2f}"


def generate_variable_field(rng: Rng) -> str:
    code = pick_characters(rng, CODE_CHARACTERS, int(rng.integers(5, 16)))
    return (
        code,
        f"{generate_prose(rng, 14).title()} {generate_amount(rng)}",
        f"{generate_prose(rng, 8)}: {code}",
    )[rng.integers(3)]
