"""Recent passes stay in the inspection process, on the runtime, until the console asks for them."""

import numpy as np

from edge.config import load_config
from edge.daemon.inspection import server as server_module
from edge.daemon.inspection.server import InspectionServer, PageRequest
from edge.daemon.rendering.server import RenderedPage
from edge.ipc.shared_memory import SharedObject
from edge.jobs.reference_source import InspectionSetup
from edge.scanners.directory import DirectoryWatcher
from engines.settings import Handling, Sensitivity
from tests.support.daemon_harness import create_page
from tests.support.fake_daemon import PixelPipeline


def test_the_latest_scans_are_retained_and_downloaded_only_on_export(harness, monkeypatch):
    downloads = []
    monkeypatch.setattr(server_module, "to_host", lambda array: downloads.append(array) or array)
    pixels = create_page(1)
    harness.configure(console={"port": 0})
    harness.drop_scans(pixels, pixels, pixels)
    page = PageRequest(SharedObject.create(), (1, 0), None)
    page.shared_page.write(RenderedPage(InspectionSetup(None, Sensitivity(), Handling()), pixels))
    server = InspectionServer(None, load_config(harness.config_path), PixelPipeline())
    server.open_engine()
    scan_ids = []
    for file in DirectoryWatcher(harness.directory / "incoming", bool).list_pending_files():
        scan_ids.append(scan_id := server.read_file(file, None))
        server.inspect(scan_id, page, len(scan_ids), None)
        retained_ids = server.retain_scan(scan_id, page.key, max_bytes=4 * pixels.nbytes)
        server.release_scan(scan_id)
    assert retained_ids == set(scan_ids[1:]) and not downloads

    output = SharedObject.create()
    server.export_scan(scan_ids[1], page.key, output)
    raster, aligned = output.read()
    assert np.array_equal(raster.pixels, pixels) and np.array_equal(aligned, pixels) and len(downloads) == 1
    output.discard()
    page.shared_page.discard()
