"""The limits that a real process cannot reach quickly, on a fake method."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from starlette.exceptions import HTTPException
from starlette.requests import Request

import sdk
from sdk.imaging.geometry import Preprocessing
from sdk.server import bodies
from sdk.server.batching import Batcher, BatchKey


def explain_first_pixels(crops, target_index):
    values = [int(crop.frame.pixels[0, 0, 0]) for crop in crops]
    if 0 in values:
        raise sdk.DeviceError("out of memory")
    return values


def run_batcher(values, edge_length=4, **settings):
    """Submit one uniform image for each value. Return each one's value or status code, and the batch sizes."""
    method = SimpleNamespace(worker_count=1, max_batch_size=4, min_decoded_edge_length=0, explain=explain_first_pixels)
    images = [np.broadcast_to(np.uint8(value), (edge_length, edge_length, 3)) for value in values]
    batch_sizes = []

    async def submit_images(batcher):
        return await asyncio.gather(*batcher.submit_images(images, BatchKey(Preprocessing((4, 4)), None, ".json")))

    arguments = (sdk.ServerSettings(**settings), lambda *_: b"", batch_sizes.append)
    with closing(Batcher(method, *arguments)) as batcher:
        outcomes = asyncio.run(submit_images(batcher))
    return [getattr(outcome, "status_code", None) or outcome.explanation for outcome in outcomes], batch_sizes


def test_batcher_isolates_a_failing_image():
    assert run_batcher([1, 0, 3]) == ([1, 503, 3], [3, 1, 1, 1])


def test_batcher_splits_a_batch_of_large_images():
    assert run_batcher([1, 2, 3], edge_length=4000) == ([1, 2, 3], [2, 1])


def test_batcher_skips_an_expired_image():
    assert run_batcher([1], queue_timeout=1e-9) == ([503], [])


def test_body_reader_limits_and_releases_total_memory(monkeypatch):
    monkeypatch.setattr(bodies, "_MIN_TOTAL_BYTES", 0)
    monkeypatch.setattr(bodies, "_MIN_BUFFERED_BODY_COUNT", 1)
    reader = bodies.BodyReader(sdk.ServerSettings(max_body_megabytes=1))

    async def receive():
        return {"type": "http.request", "body": bytes(600_000)}

    def read_body():
        return reader.read_body(Request({"type": "http", "headers": []}, receive))

    async def read_bodies():
        async with read_body():
            with pytest.raises(HTTPException, match="503"):
                await read_body().__aenter__()
        async with read_body() as body:
            return len(body)

    assert asyncio.run(read_bodies()) == 600_000
