"""`sidelight serve` as a real process on loopback, called with tritonclient, curl and plain sockets."""

import http.client
import io
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pytest
import tritonclient.http as triton
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

import sdk
from sdk.cli import main

TOKEN = "0123456789abcdef"
AUTHORIZATION = {"Authorization": f"Bearer {TOKEN}"}
INFER_PATH = "/v2/models/side/infer"
RUN_MAIN = "import sys; from sdk.cli import main; sys.exit(main())"
# While the file `pause` exists, each batch blocks. Tests use this to fill the queue without depending on timing.
PAUSE_BATCHES = """
import pathlib, time
from sdk.methods.side.method import SideMethod
explain = SideMethod.explain
def explain_when_resumed(*arguments, **keywords):
    while pathlib.Path({pause_path!r}).exists():
        time.sleep(0.01)
    return explain(*arguments, **keywords)
SideMethod.explain = explain_when_resumed
SideMethod.worker_count = 1
"""


class Server:
    def __init__(self, process, pause_path):
        self.process = process
        self.pause_path = pause_path
        ready_line = process.stdout.readline()
        assert ready_line.startswith("Serving side at http://127.0.0.1:"), ready_line
        self.port = int(ready_line.rpartition(":")[2])

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)

    def send_request(self, path, body=None, headers=None):
        """Return the open connection, whose response has not been read."""
        connection = self.connect()
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        return connection

    def send_partial_body(self, body, byte_count):
        return self.send_request("/explain", body[:byte_count], {"Content-Length": str(len(body))})

    def fetch(self, path, body=None, headers=None):
        return read_response(self.send_request(path, body, headers))

    def get_metric(self, name, **labels):
        families = text_string_to_metric_families(self.fetch("/metrics")[1].decode())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_for_metric(self, name, expected, **labels):
        deadline = time.monotonic() + 30
        while (actual := self.get_metric(name, **labels)) != expected:
            assert time.monotonic() < deadline, f"{name} is {actual}, expected {expected}"
            time.sleep(0.01)

    @contextmanager
    def pause_worker(self, body):
        """Block the only worker inside one request, which must succeed afterwards."""
        batch_count = self.get_metric("sidelight_batch_size_count", method="side")
        self.pause_path.touch()
        try:
            connection = self.send_request("/explain", body)
            self.wait_for_metric("sidelight_batch_size_count", batch_count + 1, method="side")
            yield
        finally:
            self.pause_path.unlink()
        assert read_response(connection)[0] == 200


def read_response(connection):
    with closing(connection):
        response = connection.getresponse()
        return response.status, response.read()


@contextmanager
def start_server(model_path, directory, *arguments, **environment):
    pause_path = directory / "pause"
    code = PAUSE_BATCHES.format(pause_path=str(pause_path)) + RUN_MAIN
    command = [sys.executable, "-c", code, "serve", model_path, "--device", "cpu", "--port", 0, *arguments]
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        try:
            yield Server(process, pause_path)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(side_file, tmp_path_factory):
    """A server with no token and no segmenter."""
    directory = tmp_path_factory.mktemp("server")
    limits = ["--max-queue-size", 8, "--max-body-megabytes", 1, "--read-timeout", 1]
    with start_server(side_file, directory, *limits, SIDELIGHT_CACHE=str(directory)) as server:
        yield server


@pytest.fixture(scope="module")
def token_server(side_file, segmenter, tmp_path_factory):
    """A server with a token and the gallery, whose default method is EEAC."""
    directory = tmp_path_factory.mktemp("token_server")
    (directory / "token").write_text(f"\ufeff{TOKEN}\r\n", "utf-8")
    arguments = ["--token-file", directory / "token", "--gallery", "--segmenter", segmenter, "--budget", 16]
    with start_server(side_file, directory, *arguments) as server:
        yield server


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


@pytest.fixture(scope="module")
def files(toy_images):
    return [path.read_bytes() for path in toy_images]


def encode_pixel_request(**changes):
    tensor = {"name": "image", "datatype": "UINT8", "shape": [1, 1, 1, 3], "data": [1, 2, 3]}
    return json.dumps({"inputs": [tensor | changes]}).encode()


def create_input(array, datatype, binary_data=True):
    return triton.InferInput("image", list(array.shape), datatype).set_data_from_numpy(array, binary_data)


def test_health_and_metadata_follow_the_protocol(client, explainer):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("side", "1")
    assert not client.is_model_ready("other")
    assert not client.is_model_ready("side", "2")
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    metadata = client.get_model_metadata("side")
    assert metadata["parameters"]["labels"] == list(explainer.card.labels)
    result = client.infer("side", [create_input(np.zeros((1, 5, 7, 3), np.uint8), "UINT8")]).get_response()
    actual = [(output["name"], output["datatype"], [-1, *output["shape"][1:]]) for output in result["outputs"]]
    assert actual == [(output["name"], output["datatype"], output["shape"]) for output in metadata["outputs"]]


@pytest.mark.parametrize("binary_data", [True, False])
def test_infer_on_pixels_equals_explain(client, explainer, sample_image, binary_data):
    images = np.stack([sample_image, sample_image[::-1]])[:, ::2, ::2]
    outputs = [triton.InferRequestedOutput(name, binary_data) for name in ("logits", "score", "explanation")]
    result = client.infer("side", [create_input(images, "UINT8", binary_data)], outputs=outputs, request_id="7")
    expected = [explainer.explain(image) for image in images]
    assert result.get_response()["id"] == "7"
    assert result.as_numpy("label") is None
    assert list(map(json.loads, result.as_numpy("explanation"))) == [item.to_dict() for item in expected]
    np.testing.assert_array_equal(result.as_numpy("logits"), [item.logits for item in expected])
    np.testing.assert_array_equal(result.as_numpy("score"), np.float32([item.score for item in expected]))


def test_infer_on_files_explains_the_target(client, explainer, files):
    result = client.infer("side", [create_input(np.array(files[:3], object), "BYTES")], parameters={"target": 5})
    assert list(result.as_numpy("label")) == [explainer.card.labels[5].encode()] * 3
    expected = [explainer.explain(file, target=5).to_dict() for file in files[:3]]
    assert list(map(json.loads, result.as_numpy("explanation"))) == expected


def test_infer_accepts_nested_json_data(server):
    flat_response = server.fetch(INFER_PATH, encode_pixel_request())
    assert flat_response[0] == 200
    assert server.fetch(INFER_PATH, encode_pixel_request(data=[[[[1, 2, 3]]]])) == flat_response


@pytest.mark.parametrize("binary_data", [True, False])
def test_infer_never_reads_a_path(client, toy_images, binary_data):
    with pytest.raises(InferenceServerException, match=r"\[400\].*(not an image|is not read)"):
        client.infer("side", [create_input(np.array([bytes(toy_images[0])], object), "BYTES", binary_data)])


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_explain_route_with_curl(server, explainer, toy_images):
    def run_curl(query, *arguments):
        url = f"http://127.0.0.1:{server.port}/explain{query}"
        return subprocess.check_output(["curl", "-s", "--noproxy", "*", *arguments, url])

    upload = ["--data-binary", f"@{toy_images[0]}"]
    label = explainer.card.labels[3]
    assert run_curl("", *upload) == explainer.explain(toy_images[0]).encode(".json")
    assert run_curl("", "--url-query", f"target={label}", *upload) == explainer.explain(
        toy_images[0], target=label
    ).encode(".json")
    assert Image.open(io.BytesIO(run_curl("?format=png", *upload))).format == "PNG"
    assert b"--data-binary" in run_curl("", "-F", f"image=@{toy_images[0]}")


def test_explain_route_applies_the_bit_depth(server, explainer, sample_image):
    buffer = io.BytesIO()
    Image.fromarray(sample_image[..., 0].astype(np.uint16) << 4).save(buffer, "PNG")
    expected = explainer.explain(buffer.getvalue(), bit_depth=12).encode(".json")
    assert server.fetch("/explain?bit_depth=12", buffer.getvalue()) == (200, expected)


def test_figure_has_training_patches_only_if_allowed(server, token_server, side_file, explainer, files, tmp_path):
    without_companion = sdk.Explainer(shutil.copy(side_file, tmp_path), "cpu")
    expected_private = without_companion.explain(files[0]).encode(".png")
    expected_public = explainer.explain(files[0]).encode(".png")
    assert expected_private != expected_public
    assert server.fetch("/explain?format=png", files[0]) == (200, expected_private)
    assert token_server.fetch("/explain?format=png&method=side", files[0], AUTHORIZATION) == (200, expected_public)


def test_default_method_has_the_operators_settings(token_server):
    buffer = io.BytesIO()
    Image.new("RGB", (40, 30), "red").save(buffer, "PNG")  # a blank image skips the slow segmenter
    status, body = token_server.fetch("/explain", buffer.getvalue(), AUTHORIZATION)
    record = json.loads(body)
    assert (status, record["method"], record["settings"]["budget"]) == (200, "eeac", 16)


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "cause"),
    [
        ("/explain", b"", {}, 400, "empty"),
        ("/explain", b"text", {}, 400, "not an image"),
        ("/explain?target=nothing", b"x", {}, 400, "no class 'nothing'"),
        ("/explain?target=" + "9" * 5000, b"x", {}, 400, "No class"),
        ("/explain?method=lime", b"x", {}, 400, "'lime'"),
        ("/explain?method=cam", b"x", {}, 400, "SIDE"),
        ("/explain?bit_depth=x", b"x", {}, 400, "integer"),
        ("/explain?bit_depth=40", b"x", {}, 400, "40"),
        ("/explain?format=html", b"x", {}, 400, "'html'"),
        ("/explain?path=image.png", b"x", {}, 400, "'path'"),
        ("/explain", bytes(2 << 20), {}, 413, "1,048,576 bytes"),
        ("/explain", [bytes(1 << 19)] * 3, {}, 413, "1,048,576 bytes"),
        ("/explain", b"x", {"Content-Encoding": "gzip"}, 415, "gzip"),
        ("/explain", None, {}, 405, "POST"),
        ("/other", None, {}, 404, "/explain"),
        ("/v2/models/other/infer", b"{}", {}, 404, "'side'"),
        (INFER_PATH, b"{", {}, 400, "invalid"),
        (INFER_PATH, b'{"id": "\xff"}', {}, 400, "invalid"),
        (INFER_PATH, b"{}", {"Inference-Header-Content-Length": "3"}, 400, "Content-Length"),
        (INFER_PATH, b"{}", {"Inference-Header-Content-Length": "x"}, 400, "Content-Length"),
        (INFER_PATH, encode_pixel_request(datatype="FP32"), {}, 400, "FP32"),
        (INFER_PATH, encode_pixel_request(shape=[1, 3, 1, 1]), {}, 400, "height, width, 3"),
        (INFER_PATH, encode_pixel_request(shape=[1, 10**9, 10**9, 3]), {}, 400, "does not match"),
        (INFER_PATH, encode_pixel_request(shape=[9, 1, 1, 3]), {}, 413, "at most 8"),
        (INFER_PATH, encode_pixel_request(data=[1, 2, 256]), {}, 400, "0 to 255"),
        (INFER_PATH, encode_pixel_request(data=[0.1, 0.2, 0.3]), {}, 400, "0 to 255"),
        (INFER_PATH, encode_pixel_request(parameters={"binary_data_size": 3}), {}, 400, "0 bytes follow"),
        (
            INFER_PATH,
            encode_pixel_request(datatype="BYTES", shape=[1], parameters={"binary_data_size": 0}),
            {},
            400,
            "prefix",
        ),
        ("/v2", None, {"Host": "page.example:8000"}, 403, "Host"),
        ("/v2", None, {"Host": "localhost.page.example"}, 403, "Host"),
        ("/explain", b"x", {"Origin": "null"}, 403, "web pages"),
        ("/metrics", None, {"Sec-Fetch-Site": "cross-site"}, 403, "web pages"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_request_gets_its_cause(server, path, body, headers, status, cause):
    actual_status, content = server.fetch(path, body, headers)
    assert actual_status == status
    assert cause in json.loads(content)["error"]


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:8000", "[::1]", "[::1]:8000"])
def test_loopback_host_header_is_accepted(server, host):
    assert server.fetch("/v2", headers={"Host": host})[0] == 200


def test_image_with_too_many_pixels_gets_413(server, files):
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + files[0][24:29]
    status, body = server.fetch(
        "/explain", files[0][:12] + header + struct.pack(">I", zlib.crc32(header)) + files[0][33:]
    )
    assert status == 413
    assert b"pixels" in body


def test_server_fault_reveals_no_path(server, files):
    status, body = server.fetch("/explain?method=eeac", files[0])  # the segmenter is missing
    assert status == 500
    assert b"/" not in body


def test_token_is_required_except_for_health(token_server):
    assert token_server.fetch("/v2/health/ready")[0] == 200
    assert token_server.fetch("/v2", headers=AUTHORIZATION | {"Host": "proxy.example"})[0] == 200
    for path, body in [
        ("/v2", None),
        ("/v2/models/side", None),
        ("/metrics", None),
        ("/explain", b"x"),
        (INFER_PATH, b"x"),
    ]:
        for authorization in ["", TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN[:-1]}", "Bearer é"]:
            assert token_server.fetch(path, body, {"Authorization": authorization})[0] == 401


def test_concurrent_requests_get_their_own_results(server, explainer, files):
    cases = [(file, index % 3) for index, file in enumerate(files)]
    explanation_count = server.get_metric("sidelight_explanations_total")
    with ThreadPoolExecutor(8) as executor:
        responses = list(executor.map(lambda case: server.fetch(f"/explain?target={case[1]}", case[0]), cases))
    assert responses == [(200, explainer.explain(file, target=target).encode(".json")) for file, target in cases]
    assert server.get_metric("sidelight_explanations_total") == explanation_count + len(cases)


def test_full_queue_rejects_and_then_drains_in_batches(server, explainer, files):
    bodies = [files[0][:200], *files[1:8]]
    with server.pause_worker(files[0]):
        connections = [server.send_request("/explain", body) for body in bodies]
        server.wait_for_metric("sidelight_queue_size", 8)
        batch_count = server.get_metric("sidelight_batch_size_count")
        with closing(server.send_request("/explain", files[0])) as connection:
            response = connection.getresponse()
            assert (response.status, response.headers["Retry-After"]) == (503, "1")
        assert server.fetch(INFER_PATH, encode_pixel_request())[0] == 503
        assert server.fetch("/v2/health/live")[0] == 200
    corrupt_response, *responses = map(read_response, connections)
    assert corrupt_response[0] == 400
    assert responses == [(200, explainer.explain(body).encode(".json")) for body in bodies[1:]]
    assert server.get_metric("sidelight_batch_size_count") == batch_count + 8 / explainer.backend.max_batch_size


def test_disconnect_frees_the_queue(server, files):
    disconnect_count = server.get_metric("sidelight_request_duration_seconds_count", code="499")
    with server.pause_worker(files[0]):
        connection = server.send_request("/explain", files[1])
        server.wait_for_metric("sidelight_queue_size", 1)
        connection.close()
        server.wait_for_metric("sidelight_queue_size", 0)
        server.send_partial_body(files[0], 10).close()
        server.wait_for_metric("sidelight_request_duration_seconds_count", disconnect_count + 2, code="499")


def test_slow_clients_time_out_without_blocking_others(server, files):
    connections = [server.send_partial_body(files[0], 10) for _ in range(12)]  # more than the queue holds
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as slow_headers:
        slow_headers.sendall(b"POST /explain HTTP/1.1\r\n")
        assert server.fetch("/explain", files[0])[0] == 200
        assert [read_response(connection)[0] for connection in connections] == [408] * 12
        assert slow_headers.recv(1) == b""


def test_oversize_headers_are_rejected(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(b"GET /v2 HTTP/1.1\r\nX-Padding: ")
        server.fetch("/v2")  # the server has now read the start of the headers
        connection.sendall(b"x" * ((64 << 10) + 1))
        assert b"headers exceed" in connection.recv(1000)


def test_sigterm_completes_open_requests(side_file, explainer, files, tmp_path):
    with start_server(side_file, tmp_path) as server:
        with server.pause_worker(files[0]):
            queued = server.send_request("/explain", files[1])
            uploading = server.send_partial_body(files[2], 10)
            idle = server.send_request("/v2")
            idle.getresponse().read()
            server.wait_for_metric("sidelight_queue_size", 1)
            server.process.send_signal(signal.SIGTERM)
            with closing(idle):
                assert idle.sock.recv(1) == b""  # the shutdown has begun
            uploading.send(files[2][10:])
        assert read_response(queued) == (200, explainer.explain(files[1]).encode(".json"))
        assert read_response(uploading) == (200, explainer.explain(files[2]).encode(".json"))
        assert server.process.wait(30) == 0


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0", "192.0.2.1", "localhost.example"])
def test_settings_need_a_token_beyond_loopback(host):
    with pytest.raises(sdk.InvalidArgumentError, match="other machines"):
        sdk.ServerSettings(host)
    assert TOKEN not in repr(sdk.ServerSettings(host, token=TOKEN))
    assert sdk.ServerSettings(host, allow_unauthenticated=True).token is None


@pytest.mark.parametrize("token", ["", "short", f"{TOKEN} {TOKEN}"])
def test_serve_rejects_an_invalid_token_variable(token, monkeypatch, capsys):
    monkeypatch.setenv("SIDELIGHT_TOKEN", token)
    assert main(["serve", "missing.onnx"]) == 1
    assert "16 or more" in capsys.readouterr().err


def test_serve_reports_a_port_in_use(server, side_file, capsys):
    assert main(["serve", str(side_file), "--device", "cpu", "--port", str(server.port)]) == 1
    assert f"--port {server.port}" in capsys.readouterr().err


def test_serve_fails_at_start_without_the_default_methods_segmenter(classifier_file, capsys):
    assert main(["serve", str(classifier_file), "--device", "cpu", "--port", "0"]) == 1
    assert "export-sam" in capsys.readouterr().err


def test_metrics_report_drift(side_file, explainer, toy_images, tmp_path):
    monitor = sdk.DriftMonitor(explainer)
    with start_server(side_file, tmp_path) as server:
        for angle in (90, 180, 270):
            for path in toy_images:
                body = io.BytesIO()
                Image.open(path).rotate(angle).save(body, "PNG")
                assert server.fetch("/explain", body.getvalue())[0] == 200
                monitor.update(explainer.explain(body.getvalue()))
        assert server.fetch("/explain?target=0", body.getvalue())[0] == 200
        expected = monitor.get_status()
        assert expected.is_drifting
        assert server.get_metric("sidelight_drift") == 1
        assert server.get_metric("sidelight_drift_samples") == expected.sample_count
        for each in expected.signals:
            z_score = server.get_metric("sidelight_drift_signal_z_score", signal=each.name)
            assert z_score == pytest.approx(each.z_score, abs=0.01)
