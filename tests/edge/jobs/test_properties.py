"""Seeded property tests of the frame decoder, buffer pool, evidence and page index."""

import random

import numpy as np
import pytest

from edge.evidence.store import EvidenceStore, get_evidence_path
from edge.gates.tagged_protocol import FrameDecoder, encode_frame
from edge.jobs.page_index import PageIndex, compute_page_descriptor
from edge.scanners.base import BufferPool
from simulator.controller import encode_tagged_frame
from simulator.line import Line
from simulator.pages import compose_page


@pytest.mark.parametrize("seed", range(20))
def test_frames_are_decoded_despite_noise_and_splits_unless_a_bit_is_flipped(seed):
    rng = random.Random(seed)
    stream = b""
    sent = []
    for _ in range(30):
        body = f"{rng.choice(['SHEET', 'ACK,PASS'])},{rng.randrange(10**7)}"
        assert encode_frame(body) == encode_tagged_frame(body)
        data = bytearray(encode_tagged_frame(body))
        if rng.random() < 0.3:
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        else:
            sent.append(body)
        stream += b"\0" + rng.randbytes(rng.randrange(60)) + data
    decoder = FrameDecoder()
    split_offsets = sorted(rng.sample(range(len(stream)), 80))
    assert [
        body
        for a, b in zip([0, *split_offsets], [*split_offsets, None], strict=True)
        for body in decoder.feed(stream[a:b])
    ] == sent


def test_a_buffer_in_use_is_not_allocated_again():
    buffers = BufferPool(2)
    first, second = (buffers.acquire((4, 6, 1), np.uint16) for _ in range(2))
    buffers.release(np.zeros(4))
    assert buffers.acquire((4, 6, 1), np.uint16) is None
    buffers.release(first[1:3])
    third = buffers.acquire((2, 6, 1), np.uint16)
    assert np.shares_memory(third, first) and not np.shares_memory(third, second)


def test_evidence_keeps_the_newest_within_its_quota_across_restarts(tmp_path):
    image = bytes(9000)
    for numbers in (range(1, 8), range(8, 12)):
        evidence = EvidenceStore(tmp_path, quota_mb=0.03, retention_days=1)
        for number in numbers:
            evidence.save_file(number, image)
            assert sum(path.stat().st_size for path in (tmp_path / "evidence").iterdir()) <= 30_000
    assert get_evidence_path(tmp_path, 11).exists() and not get_evidence_path(tmp_path, 7).exists()


def test_raw_scans_on_a_belt_find_their_pages_in_the_index():
    rng = np.random.default_rng(0)
    index = PageIndex()
    pages = [compose_page(rng, size_px=(300, 400)) for _ in range(24)]
    for number, page in enumerate(pages):
        index.add(1, number, compute_page_descriptor(page.artwork))
    for number in range(8):
        line = Line.draw(number)
        assert (1, number) in index.search_thumbnail(
            compute_page_descriptor(line.run(pages[number], rng).scan, line.px_per_mm).thumbnail
        )
