"""A page that is prepared on the GPU runtime has the features that it has on the host."""

import pickle

import numpy as np
import pytest

from calibration.colour_table import ColourTable, build_lattice
from calibration.store import Calibration
from engines.imaging.raster import Raster
from engines.preprocessing.reference import apply_colour_table, prepare_page
from engines.settings import Sensitivity
from simulator.statements import compose_statement
from tests.support.kernel_checks import assert_kernel_parity


def build_table(input_count, output_count):
    levels = 20 + 200 * (build_lattice(5, input_count) / 255) ** 2
    nodes = (levels[:, :output_count] + levels[:, -1:]) / 2
    return ColourTable(nodes.reshape(*[5] * input_count, -1).astype(np.float32))


@pytest.mark.parametrize(("input_count", "output_count"), [(1, 3), (3, 3), (3, 1), (4, 3), (4, 1)])
def test_a_colour_table_gives_the_same_levels(open_gpu, input_count, output_count):
    artwork = np.random.default_rng(0).integers(0, 256, (20, 30, input_count), np.uint8)
    artwork[0, :2] = [[0], [255]]
    mosaic = build_table(max(3, input_count), output_count).mosaic
    assert_kernel_parity(open_gpu(), apply_colour_table, artwork, mosaic)


def test_a_statement_has_the_same_features(open_gpu):
    page = Raster(compose_statement(np.random.default_rng(1)).rasterise(300).artwork, 300)
    arguments = page, Calibration(tables={3: build_table(3, 3)}), Sensitivity()
    expected = prepare_page(*arguments)
    runtime = open_gpu()
    with runtime.wait_for_builds():
        prepared = pickle.loads(pickle.dumps(prepare_page(*arguments, runtime=runtime)))
    assert not runtime.kernels.host_run_counts
    np.testing.assert_allclose(prepared.rendered.astype(int), expected.rendered, atol=2)
    features, expected_features = prepared.features, expected.features
    assert [code.symbology for code in features.barcodes] == ["QRCode", "Code128"]
    for centres, expected_centres in (
        (features.glyph_tiles.centres, expected_features.glyph_tiles.centres),
        (features.register_sites.centres, expected_features.register_sites.centres),
    ):
        common = set(map(tuple, centres)) & set(map(tuple, expected_centres))
        assert len(common) >= 0.8 * max(len(centres), len(expected_centres))
