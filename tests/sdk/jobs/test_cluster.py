"""Tests on a real local Ray instance, started as `explain_on_ray` starts it."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest

import sdk
from sdk.cli import main
from sdk.jobs.ray_session import connect_to_ray


@pytest.fixture(scope="module")
def ray():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        with connect_to_ray(None) as ray:
            yield ray


def list_descendant_commands():
    """Return the command line of this process and of each descendant, by process ID."""
    parents = {}
    commands = {}
    for directory in Path("/proc").glob("[0-9]*"):
        try:
            parents[int(directory.name)] = int((directory / "stat").read_text().rpartition(")")[2].split()[1])
            commands[int(directory.name)] = (directory / "cmdline").read_text()
        except OSError:
            continue
    process_ids = {os.getpid()}
    while children := {pid for pid, parent in parents.items() if parent in process_ids} - process_ids:
        process_ids |= children
    return {pid: commands.get(pid, "") for pid in process_ids}


def test_explain_on_ray_matches_local_run_when_worker_is_killed(ray, side_file, explainer, toy_images, tmp_path):
    image_directory = tmp_path / "images"
    image_directory.mkdir()
    for index in range(3000):
        (image_directory / f"{index:04} é.png").symlink_to(toy_images[index % len(toy_images)])
    (image_directory / "0100 empty.jpg").touch()
    records_path = tmp_path / "ray.jsonl"
    kill_states = []
    finished = threading.Event()

    def kill_worker():
        while not finished.is_set() and not (records_path.exists() and records_path.stat().st_size):
            time.sleep(0.005)
        pid = next(pid for pid, command in list_descendant_commands().items() if "_Worker" in command)
        memory_maps = Path(f"/proc/{pid}/maps").read_text()
        os.kill(pid, signal.SIGKILL)
        kill_states.append((records_path.read_bytes().count(b"\n"), "onnxruntime" in memory_maps))

    kill_thread = threading.Thread(target=kill_worker)
    kill_thread.start()
    try:
        assert sdk.explain_on_ray(side_file, image_directory, records_path) == {"explained": 3000, "failed": 1}
    finally:
        finished.set()
        kill_thread.join()
    ((record_count_at_kill, had_loaded_model),) = kill_states
    assert had_loaded_model
    assert record_count_at_kill < 2000
    sdk.explain_folder(explainer, image_directory, tmp_path / "local.jsonl")
    assert records_path.read_bytes() == (tmp_path / "local.jsonl").read_bytes()


def test_explain_command_resumes_local_run_on_ray(ray, side_file, explainer, toy_images, tmp_path, capsys):
    directory = toy_images[0].parent
    sdk.explain_folder(explainer, toy_images[0], tmp_path / "out")
    assert (
        main(["explain", str(side_file), str(directory), "-o", str(tmp_path / "out"), "--ray", "--workers", "1"]) == 0
    )
    assert "1 done before, 5 explained" in capsys.readouterr().out
    assert len(list(tmp_path.glob("out/*.png"))) == 6


def test_explain_on_ray_rejects_invalid_job_without_waiting(ray, side_file, toy_data, tmp_path):
    with pytest.raises(sdk.InvalidArgumentError, match="room for"):
        sdk.explain_on_ray(side_file, toy_data, tmp_path / "a.jsonl", cluster=sdk.Cluster(workers=10_000, gpus=1))
    with pytest.raises(sdk.SidelightError, match="Did you mean 'tanker'"):
        sdk.explain_on_ray(side_file, toy_data, tmp_path / "a.jsonl", target="tankr")
    assert not list(tmp_path.iterdir())


def test_connect_to_ray_starts_private_instance_without_usage_reporter(ray):
    commands = list_descendant_commands().values()
    assert any("raylet" in command for command in commands)
    assert not any("dashboard/dashboard.py" in command for command in commands)
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
