"""The traversal of a TIFF's chain of image file directories (IFDs)."""

import struct
from contextlib import closing

import numpy as np
import pytest
import tifffile

from calibration.errors import InputError
from edge.formats import tiff

IFD = struct.Struct("<H HHII HHII I")


def write_chain(path, order, last_link_index=None):
    """Write adjacent IFDs that are linked in `order`. The last links to `last_link_index`, if given."""
    offsets = [8 + index * IFD.size for index in order]
    last_link = 0 if last_link_index is None else offsets[last_link_index]
    links = dict(zip(offsets, [*offsets[1:], last_link], strict=True))
    ifds = (IFD.pack(2, 256, 3, 1, 1, 257, 3, 1, 1, links[offset]) for offset in sorted(links))
    path.write_bytes(b"II*\0" + struct.pack("<I", offsets[0]) + b"".join(ifds))
    return path


@pytest.mark.parametrize(
    "order", [range(1000), range(999, -1, -1), np.random.default_rng(0).permutation(1000)]
)
def test_max_pages_is_exact_in_any_file_order(tmp_path, monkeypatch, order):
    path = write_chain(tmp_path / "job.tif", order)
    monkeypatch.setattr(tiff, "MAX_PAGES", 1000)
    with closing(tiff.TiffReader(path)) as reader:
        assert len(reader) == 1000
    monkeypatch.setattr(tiff, "MAX_PAGES", 999)
    with pytest.raises(InputError, match="more than 999 pages"):
        tiff.TiffReader(path)


@pytest.mark.parametrize("last_link_index", [0, 137, 299])
def test_a_cycle_is_refused(tmp_path, last_link_index):
    with pytest.raises(InputError, match="loop"):
        tiff.TiffReader(write_chain(tmp_path / "job.tif", range(300), last_link_index))


@pytest.mark.parametrize("missing_byte_count", [1, 4, 20, IFD.size])
def test_a_truncated_chain_is_refused(tmp_path, missing_byte_count):
    path = write_chain(tmp_path / "job.tif", range(300))
    path.write_bytes(path.read_bytes()[:-missing_byte_count])
    with pytest.raises(InputError, match="damaged or cut short"):
        tiff.TiffReader(path)


@pytest.mark.parametrize("bigtiff", [False, True])
@pytest.mark.parametrize("byteorder", "<>")
def test_thumbnails_are_skipped_when_an_ifd_exceeds_the_block(tmp_path, monkeypatch, bigtiff, byteorder):
    monkeypatch.setattr(tiff, "IFD_BLOCK_BYTES", 64)
    with tifffile.TiffWriter(tmp_path / "job.tif", bigtiff=bigtiff, byteorder=byteorder) as writer:
        for level in range(6):
            writer.write(np.full((8, 8), level, np.uint8), subfiletype=level % 2)
    with closing(tiff.TiffReader(tmp_path / "job.tif")) as reader:
        assert [reader.decode(index).pixels.max() for index in range(len(reader))] == [0, 2, 4]
