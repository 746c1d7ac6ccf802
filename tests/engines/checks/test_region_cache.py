import numpy as np
import pytest
import zxingcpp

from engines.checks import region_cache
from engines.checks.barcode_reference import decode_regions
from engines.checks.region_cache import RegionCache

REGION_SIDE_PX = 500


@pytest.fixture
def searched_shapes(monkeypatch):
    """The shape of each image that zxing-cpp searches."""
    shapes = []
    read_barcodes = zxingcpp.read_barcodes

    def record_search(image, **options):
        shapes.append(image.shape)
        return read_barcodes(image, **options)

    monkeypatch.setattr(zxingcpp, "read_barcodes", record_search)
    return shapes


def decode_page(text, left, top, cache):
    symbol = zxingcpp.create_barcode(text, zxingcpp.BarcodeFormat.QRCode)
    image = np.asarray(zxingcpp.write_barcode_to_image(symbol, scale=6))
    page = np.full((800, 800), 255, np.uint8)
    page[top + 100 :, left + 100 :][: len(image), : len(image)] = image
    (code,) = decode_regions(
        page, np.array([[left, top, left + REGION_SIDE_PX, top + REGION_SIDE_PX]]), cache
    )
    return code.text, code.corners.tolist(), code.modules.tolist()


def test_a_repeated_region_is_searched_once_and_gives_its_own_position(searched_shapes):
    cache = RegionCache()
    offsets = [(0, 0), (0, 0), (130, 270)]
    cached = [decode_page("1234", *offset, cache) for offset in offsets]
    assert len(searched_shapes) == 1
    assert cached == [decode_page("1234", *offset, None) for offset in offsets]


def test_a_region_with_other_data_is_searched_again():
    cache = RegionCache()
    texts = ["1234", "1235", "1234"]
    assert [decode_page(text, 0, 0, cache)[0] for text in texts] == texts


def test_one_pixel_or_another_shape_is_a_cache_miss():
    cache = RegionCache()
    region = np.zeros((400, 600), np.uint8)
    assert cache.get_or_compute(np.sum, region) == 0
    region[-1, -1] = 1
    assert cache.get_or_compute(np.sum, region) == 1
    assert [cache.get_or_compute(len, image) for image in (region, region.reshape(600, 400))] == [400, 600]


def test_the_least_recently_used_region_is_evicted(monkeypatch, searched_shapes):
    monkeypatch.setattr(region_cache, "MAX_ENTRY_COUNT", 2)
    cache = RegionCache()
    for text in ("static", "1", "static", "2", "static"):
        decode_page(text, 0, 0, cache)
    assert len(searched_shapes) == 3
    decode_page("1", 0, 0, cache)
    assert len(searched_shapes) == 4
    cache.clear()
    decode_page("1", 0, 0, cache)
    assert len(searched_shapes) == 5
