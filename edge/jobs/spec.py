"""The schema of a job ticket, and the lookup of its recipe."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from calibration.errors import InputError
from edge.formats.typed_yaml import FrozenModel, load_yaml
from edge.jobs.piece_barcodes import compile_barcode_template
from edge.jobs.piece_lists import PieceList
from edge.jobs.recipe import Recipe

PIECE_SOURCE_KEYS = ("manifest", "piece_barcode", "document_parts")
RecipeOrName = Annotated[
    Annotated[Recipe, Tag("<keys>")] | Annotated[str, Tag("<name>")],
    Discriminator(lambda value: "<keys>" if isinstance(value, dict | Recipe) else "<name>"),
]


class JobSpec(FrozenModel):
    references: Path
    copies: int | Literal["endless"] = 1
    sheets_per_piece: int = Field(default=1, ge=1)
    # The sources of mailpieces of varying length. With none, a PDF/VT file's records are used.
    manifest: Path | None = None
    piece_barcode: str | None = Field(default=None, max_length=200)
    document_parts: bool | None = None
    # What happens to the good sheets of a piece that is already broken.
    broken_pieces: Literal["divert", "deliver"] = "divert"
    dpi: float | None = Field(default=None, gt=0)
    recipe: RecipeOrName = Recipe()

    @property
    def is_decor(self) -> bool:
        return self.references.suffix.lower() == ".decor"

    @property
    def is_endless(self) -> bool:
        return self.copies == "endless" or self.is_decor

    @property
    def piece_source_key(self) -> str | None:
        """The key that defines pieces of varying length, if one is set."""
        return next((key for key in PIECE_SOURCE_KEYS if getattr(self, key)), None)

    @property
    def piece_fingerprint(self) -> str:
        """Changes with the keys that define the pieces."""
        return str(getattr(self, self.piece_source_key or "sheets_per_piece"))

    @property
    def piece_list(self) -> PieceList | None:
        """The file that lists the pieces, or that may do so."""
        if self.manifest:
            return PieceList(self.manifest, is_manifest=True)
        if self.document_parts:
            return PieceList(self.references, is_manifest=False)
        has_default_pieces = (
            self.document_parts is None and not self.piece_barcode and self.sheets_per_piece == 1
        )
        if has_default_pieces and self.references.suffix.lower() == ".pdf" and not self.is_endless:
            return PieceList(self.references, is_manifest=False, is_required=False)
        return None

    @model_validator(mode="after")
    def _validate_piece_source(self) -> "JobSpec":
        keys = [key for key in PIECE_SOURCE_KEYS if getattr(self, key)]
        if keys and self.is_endless:
            raise ValueError(f"an endless job has no mailpieces. Remove `{keys[0]}`, or set `copies`.")
        keys += ["sheets_per_piece"] * (self.sheets_per_piece > 1)
        if len(keys) > 1:
            raise ValueError(f"`{keys[0]}` and `{keys[1]}` both define the mailpieces. Remove one.")
        return self

    @field_validator("piece_barcode")
    @classmethod
    def _validate_piece_barcode(cls, template: str | None) -> str | None:
        if template is not None:
            compile_barcode_template(template)
        return template

    @field_validator("copies", mode="before")
    @classmethod
    def _validate_copies(cls, value: Any) -> Any:
        if value != "endless" and not (str(value).isdecimal() and int(value) > 0):
            raise ValueError(f"{value!r} is invalid. Give a whole number from 1, or `endless`.")
        return value


def list_saved_recipes(directory: Path | None) -> dict[str, Path]:
    """Return the path of each recipe, by name."""
    return {path.stem: path for path in sorted(directory.glob("[!.]*.[yY]*[mM][lL]"))} if directory else {}


def find_recipe(spec: JobSpec, directory: Path | None) -> Recipe:
    """Return the inline recipe of `spec`, or load the one that it names from `directory`."""
    if isinstance(spec.recipe, Recipe):
        return spec.recipe
    if directory is None:
        raise InputError(f"there is no recipe {spec.recipe!r}. Set `recipes` to the directory that holds it.")
    paths = list_saved_recipes(directory)
    if spec.recipe not in paths:
        alternative = f"or choose from {', '.join(paths)}" if paths else "as the directory has no recipes"
        raise InputError(
            f"{directory}: there is no recipe {spec.recipe!r}. Save {spec.recipe}.yaml, {alternative}."
        )
    return load_yaml(paths[spec.recipe], Recipe)
