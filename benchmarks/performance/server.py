"""`sidelight serve` on loopback: its throughput, the latency that it adds, and its behavior under overload.

The clients share the machine with the server, so throughput is compared for each second of the server's own CPU time.
"""

import asyncio
import itertools
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

import sdk
from benchmarks.harness.datasets import list_images
from benchmarks.harness.models import ModelFiles, train_reference_model
from benchmarks.harness.options import Options
from benchmarks.harness.reporting import print_metric
from benchmarks.harness.requirements import check_installed, require_module
from benchmarks.harness.timing import call_with_cpu_time, measure_seconds

_CLIENT_COUNT = 16
_CALLS_PER_ROUND = 10


class Reply(NamedTuple):
    image_index: int
    status: int
    body: bytes
    seconds: float


@dataclass(frozen=True)
class Server:
    process_id: int
    port: int

    def get_cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process_id}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")  # utime and stime

    def get_resident_megabytes(self) -> float:
        return int(Path(f"/proc/{self.process_id}/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


class Client:
    """A minimal HTTP client that reuses connections. A library's client would take CPU time from the server."""

    def __init__(self, server: Server, images: list[bytes]) -> None:
        self._port = server.port
        header = b"POST /explain HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        self._requests = [header % len(image) + image for image in images]
        self._idle_connections: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def __aenter__(self) -> "Client":
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        for _, writer in self._idle_connections:
            writer.close()

    async def post_image(self, request_index: int) -> Reply:
        image_index = request_index % len(self._requests)
        start_time = time.perf_counter()
        idle = self._idle_connections
        # The oldest connection is used first, so that none reaches the keep-alive timeout.
        reader, writer = idle.pop(0) if idle else await asyncio.open_connection("127.0.0.1", self._port)
        writer.write(self._requests[image_index])
        header = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(header.partition(b"content-length:")[2].split()[0]))
        idle.append((reader, writer))
        return Reply(image_index, int(header.split()[1]), body, time.perf_counter() - start_time)


@contextmanager
def start_server(*command: object) -> Iterator[Server]:
    """Run a command that prints its URL when it is ready."""
    environment = {name: value for name, value in os.environ.items() if name != "SIDELIGHT_TOKEN"}
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield Server(process.pid, int(process.stdout.readline().rpartition(":")[2]))
        finally:
            process.terminate()


def run_benchmark(options: Options) -> None:
    require_module("uvicorn")
    files, dataset = train_reference_model(options)
    images = [path.read_bytes() for path in list_images(dataset.test_directory)[: options.select(400, 16)]]
    explainer = sdk.Explainer(files.onnx_path, "cpu")
    command_path = Path(sys.executable).with_name("sidelight")
    with start_server(command_path, "serve", files.onnx_path, "--device", "cpu", "--port", 0) as server:
        asyncio.run(report_latency(options, server, explainer, images))
        request_rate = report_throughput(options, server, explainer, images)
        asyncio.run(report_overload(options, server, explainer, images, request_rate))
    # Importing PyTorch in a second process would exceed the time that quick mode has.
    if not options.quick and check_installed("fastapi") and check_installed("pytorch_grad_cam"):
        report_baseline(files, images, request_rate)


async def measure_throughput(server: Server, images: list[bytes], request_count: int) -> tuple[float, float]:
    """Return the requests per second, and the server's CPU seconds, for `_CLIENT_COUNT` clients."""
    indices = iter(range(request_count))

    async def post_images(client: Client) -> None:
        for index in indices:
            if (reply := await client.post_image(index)).status != 200:
                raise RuntimeError(f"Expected status 200, got {reply.status}: {reply.body!r}")

    start_cpu_seconds = server.get_cpu_seconds()
    start_time = time.perf_counter()
    async with Client(server, images) as client:
        await asyncio.gather(*(post_images(client) for _ in range(_CLIENT_COUNT)))
    return request_count / (time.perf_counter() - start_time), server.get_cpu_seconds() - start_cpu_seconds


def report_throughput(options: Options, server: Server, explainer: sdk.Explainer, images: list[bytes]) -> float:
    """Return the requests per second that the server sustains."""
    request_count = options.select(1200, 64)

    def explain_images() -> None:
        for _ in explainer.explain_many(itertools.islice(itertools.cycle(images), request_count)):
            pass

    rates = []
    ratios = []
    for _ in range(options.select(5, 1)):
        rate, server_seconds = asyncio.run(measure_throughput(server, images, request_count))
        rates.append(rate)
        ratios.append(call_with_cpu_time(explain_images)[1] / server_seconds)
    print_metric(f"{_CLIENT_COUNT} clients", statistics.median(rates), "images/s")
    print_metric("  of explain_many's throughput, in equal CPU time", 100 * statistics.median(ratios), "%", (">=", 85))
    return statistics.median(rates)


def report_baseline(files: ModelFiles, images: list[bytes], request_rate: float) -> None:
    with start_server(sys.executable, "-m", "benchmarks.baselines.grad_cam_server", files.directory) as server:
        asyncio.run(measure_throughput(server, images, _CLIENT_COUNT))
        rate, _ = asyncio.run(measure_throughput(server, images, 10 * _CLIENT_COUNT))
    print_metric(f"throughput over FastAPI with pytorch-grad-cam's {rate:.1f}/s", request_rate / rate, "×", (">=", 8))


async def report_latency(options: Options, server: Server, explainer: sdk.Explainer, images: list[bytes]) -> None:
    """Rounds alternate, with a pause in which the other process's threads stop spinning."""
    direct_seconds = []
    served_seconds = []
    async with Client(server, images) as client:
        for start in range(0, options.select(600, 1), _CALLS_PER_ROUND):
            indices = range(start, start + _CALLS_PER_ROUND)
            await asyncio.sleep(0.05)
            direct_seconds += [measure_seconds(explainer.explain, images[index % len(images)]) for index in indices]
            await asyncio.sleep(0.05)
            served_seconds += [(await client.post_image(index)).seconds for index in indices]
    added_milliseconds = 1000 * np.median(np.subtract(served_seconds, direct_seconds))
    name = f"one client: p50 added to explain's {1000 * statistics.median(direct_seconds):.1f} ms"
    print_metric(name, added_milliseconds, "ms", ("<", 2))


async def report_overload(
    options: Options, server: Server, explainer: sdk.Explainer, images: list[bytes], request_rate: float
) -> None:
    """Requests start on a fixed schedule, whether or not earlier ones have completed."""
    expected_bodies = [explanation.encode(".json") for explanation in explainer.explain_many(images)]
    duration = options.select(60, 0.5)
    request_count = round(2 * request_rate * duration)
    async with Client(server, images) as client:
        tasks = []
        start_time = time.perf_counter()
        for index in range(request_count):
            await asyncio.sleep(start_time + duration * index / request_count - time.perf_counter())
            tasks.append(asyncio.ensure_future(client.post_image(index)))
            if index == request_count // 4:
                initial_megabytes = server.get_resident_megabytes()
        growth = server.get_resident_megabytes() - initial_megabytes
        replies = await asyncio.gather(*tasks)
        later_replies = [await client.post_image(index) for index in range(_CLIENT_COUNT)]

    def count_wrong_replies(replies: list[Reply]) -> int:
        return sum(reply.body != expected_bodies[reply.image_index] for reply in replies)

    rejection_seconds = [reply.seconds for reply in replies if reply.status == 503]
    accepted_replies = [reply for reply in replies if reply.status != 503]
    print_metric(f"twice the load for {duration} s: served", len(accepted_replies) / duration, "images/s")
    print_metric("  rejected with 503", 100 * len(rejection_seconds) / request_count, "%", (">", 0))
    if rejection_seconds:
        print_metric("  p99 latency of a 503", 1000 * np.percentile(rejection_seconds, 99), "ms", ("<", 50))
    print_metric("  memory growth after the first quarter", growth, "MB", ("<", 10))
    print_metric("  responses that differ from explain_many's", count_wrong_replies(accepted_replies), "", ("<=", 0))
    print_metric("  failed requests afterwards", count_wrong_replies(later_replies), "", ("<=", 0))
