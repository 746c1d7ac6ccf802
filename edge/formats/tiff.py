"""TIFF and BigTIFF files of one or many pages."""

import logging
import os
import struct
import threading
from array import array
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, RESUNIT

from calibration.errors import InputError
from edge.formats.base import (
    TRANSPOSED_ORIENTATIONS,
    DecodedImage,
    Resolution,
    check_size,
    composite_on_white,
    expand_bit_depth,
    normalise_dpi_tags,
    translate_decoder_errors,
)

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MAX_PAGES = 2_000_000
# One read covers a typical IFD with its link, and the next IFDs if they are adjacent.
IFD_BLOCK_BYTES = 4096
COLOUR_CHANNELS = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
UNITS_PER_INCH = {RESUNIT.INCH: 1.0, RESUNIT.CENTIMETER: 2.54}
SUBFILE_TYPE_TAG = 254
THUMBNAIL_OR_MASK_BITS = 0b101

# tifffile logs damage and continues. This module's checks raise exceptions instead.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


class TiffReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        # Guards the file's position, which all threads share.
        self._lock = threading.Lock()
        # Each page's position among the IFDs, which include thumbnails and masks.
        self._ifd_indices = array("Q")
        self._pillow_image: Image.Image | None = None
        with translate_decoder_errors(path):
            self._file = tifffile.TiffFile(path)
            try:
                self._page_offsets = self._find_page_offsets()
            except Exception:
                self.close()
                raise

    def __len__(self) -> int:
        return len(self._page_offsets)

    def decode(self, index: int) -> DecodedImage:
        name = self._path if len(self) == 1 else f"{self._path}, page {index + 1}"
        with self._lock, translate_decoder_errors(name):
            self._file.filehandle.seek(self._page_offsets[index])
            page = tifffile.TiffPage(self._file, index)
            check_size(name, page.imagewidth, page.imagelength)
            for offset, count in zip(page.dataoffsets, page.databytecounts, strict=True):
                if not offset or not count or offset + count > self._file.filehandle.size:
                    raise EOFError("some of its rows are missing")
            if page.compression == COMPRESSION.OJPEG:
                return self._decode_old_jpeg(index, page)
            pixels = _decode_pixels(name, page)
            return DecodedImage(
                pixels,
                _read_resolution(page),
                page.iccprofile,
                page.tags.valueof("Orientation", 1),
                description=page.description,
            )

    def close(self) -> None:
        self._file.close()
        if self._pillow_image:
            self._pillow_image.close()

    def _decode_old_jpeg(self, index: int, page: tifffile.TiffPage) -> DecodedImage:
        """Decode with Pillow's libtiff, which assembles TIFF 6.0's separate JPEG tables and strips."""
        image = self._pillow_image = self._pillow_image or Image.open(self._path, formats=["TIFF"])
        image.seek(self._ifd_indices[index])
        pixels = np.atleast_3d(np.array(image))
        dpi_xy = _read_resolution(page)
        # Pillow has applied the Orientation tag.
        if dpi_xy and page.tags.valueof("Orientation") in TRANSPOSED_ORIENTATIONS:
            dpi_xy = dpi_xy[1], dpi_xy[0]
        return DecodedImage(pixels, dpi_xy, page.iccprofile)

    def _find_page_offsets(self) -> "array[int]":
        """Follow the chain of image file directories (IFDs). tifffile stops silently at a broken link."""
        layout = self._file.tiff
        link = struct.Struct(layout.offsetformat)
        # The tag count, then the first tag's code and value. Tags are sorted, so that is any NewSubfileType.
        header = struct.Struct(f"{layout.tagnoformat}H2x{layout.offsetsize}xI")
        header_size, link_size = header.size, link.size
        tag_count_size, tag_size = layout.tagnosize, layout.tagsize
        descriptor = self._file.filehandle.fileno()
        page_offsets = array("Q")
        ifd_index = 0
        checkpoint_offset = 0
        block = b""
        block_offset = 0
        offset = self._file.pages.first.offset
        while offset:
            if ifd_index == MAX_PAGES:
                raise InputError(f"{self._path}: more than {MAX_PAGES:,} pages. Split the job.")
            # Brent's cycle detection: the checkpoint moves when `ifd_index` is a power of two.
            if offset == checkpoint_offset:
                raise ValueError("its pages form a loop")
            if not ifd_index & (ifd_index - 1):
                checkpoint_offset = offset
            position = offset - block_offset
            if position < 0 or position + header_size > len(block):
                block, block_offset, position = os.pread(descriptor, IFD_BLOCK_BYTES, offset), offset, 0
                if len(block) < header_size:
                    raise EOFError(f"it ends before page {len(page_offsets) + 1}")
            tag_count, tag, value = header.unpack_from(block, position)
            if tag != SUBFILE_TYPE_TAG or not value & THUMBNAIL_OR_MASK_BITS:
                page_offsets.append(offset)
                self._ifd_indices.append(ifd_index)
            ifd_index += 1
            position += tag_count_size + tag_count * tag_size
            if position + link_size > len(block):
                block_offset += position
                block, position = os.pread(descriptor, IFD_BLOCK_BYTES, block_offset), 0
            (offset,) = link.unpack_from(block, position)
        if not page_offsets:
            page_offsets.append(self._file.pages.first.offset)
            self._ifd_indices.append(0)
        return page_offsets


def _decode_pixels(name: Path | str, page: tifffile.TiffPage) -> np.ndarray:
    # The JPEG decoder turns YCbCr into RGB.
    decodes_to_rgb = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
    channel_count = COLOUR_CHANNELS.get(PHOTOMETRIC.RGB if decodes_to_rgb else PHOTOMETRIC(page.photometric))
    is_unsigned = page.dtype is not None and page.dtype.kind in "bu" and page.dtype.itemsize <= 2
    if (
        channel_count != page.samplesperpixel - len(page.extrasamples)
        or not is_unsigned
        or page.imagedepth != 1
    ):
        raise InputError(
            f"{name}: {page.samplesperpixel} channels of {page.dtype} {PHOTOMETRIC(page.photometric).name} "
            "can't be read. Save it as grey, RGB or CMYK with 8 or 16 bits."
        )
    samples = page.asarray(maxworkers=1)
    if page.axes.startswith("S"):
        samples = np.moveaxis(samples, 0, -1)
    samples = samples.reshape(page.imagelength, page.imagewidth, -1)
    if page.photometric == PHOTOMETRIC.PALETTE:
        palette = (np.asarray(page.colormap).T >> 8).astype(np.uint8)
        colours = palette[samples[..., 0].astype(np.uint16)]
    else:
        colours = expand_bit_depth(samples[..., :channel_count], page.bitspersample)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        colours = ~colours
    for position, sample_type in enumerate(page.extrasamples, channel_count):
        if sample_type != EXTRASAMPLE.UNSPECIFIED:
            alpha = expand_bit_depth(samples[..., position], page.bitspersample)
            return composite_on_white(colours, alpha, premultiplied=sample_type == EXTRASAMPLE.ASSOCALPHA)
    return colours


def _read_resolution(page: tifffile.TiffPage) -> Resolution | None:
    units_per_inch = UNITS_PER_INCH.get(RESUNIT(page.resolutionunit or RESUNIT.NONE), 0.0)
    x_per_unit, y_per_unit = page.resolution
    return normalise_dpi_tags(x_per_unit * units_per_inch, y_per_unit * units_per_inch)
