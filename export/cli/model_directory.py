"""The directory that `train`, `convert`, `repair` and `thresholds` write: a model file, checkpoint and report."""

import json
import shutil
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from export.cli.summary import build_report_document, summarize_model
from export.exporters.model_file import serialize_model_files
from export.models.side_model import SideModel, load
from sdk.core.files import PathLike, write_files
from sdk.core.locks import hold_lock
from sdk.core.outputs import check_replaceable, compute_job_id, mark_model_files
from sdk.errors import OutputError
from sdk.escaping import escape_control_characters
from sdk.models.card import Hardware, Precision
from sdk.models.companion import get_companion_path
from sdk.reports.model_page import render_model_page

CHECKPOINT_NAME = "side.safetensors"

_MODEL_NAME = "side.onnx"
_PAGE_NAME = "report.html"
_REPORT_NAME = "report.json"
_LOCK_NAME = ".sidelight.lock"
_WORK_DIRECTORY_NAME = ".training"
_NON_IDENTIFYING_OPTIONS = ("data", "output", "overwrite", "precision", "hardware", "device", "threads")
_MAX_PRINTED_LIST_LENGTH = 10
_MAX_PAGE_LIST_LENGTH = 1000


@dataclass(frozen=True)
class ModelDirectory:
    """An output directory that `open_model_directory` has checked and locked for the job `job_id`."""

    path: Path
    job_id: str


@contextmanager
def open_model_directory(
    path: Path, command: str, source: PathLike, settings: Mapping[str, object] | None = None, *, overwrite: bool
) -> Iterator[ModelDirectory]:
    """Lock an output directory for the duration of a job. The arguments identify the job, as in `compute_job_id`.

    Raises:
        OutputError: The path is a file or is named like a model file, another run is writing to the directory, or
            it holds files of another job and `overwrite` is false.
    """
    if path.is_file() or path.suffix in (".onnx", ".safetensors"):
        raise OutputError(f"-o must be a directory for the model and its report, got the file {path}.")
    job_id = compute_job_id(command, source, path, settings)
    is_new = not path.exists()
    path.mkdir(parents=True, exist_ok=True)
    try:
        with hold_lock(path / _LOCK_NAME):
            model_paths = [path / CHECKPOINT_NAME, path / _MODEL_NAME, get_companion_path(path / _MODEL_NAME)]
            if not any(model_path.exists() for model_path in model_paths):
                model_paths.append(path / _REPORT_NAME)  # it has no marker, and belongs to the model beside it
            check_replaceable(model_paths, job_id, overwrite=overwrite)
            check_replaceable([path / _PAGE_NAME], overwrite=overwrite)
            yield ModelDirectory(path, job_id)
    finally:
        if is_new:
            with suppress(OSError):
                path.rmdir()  # succeeds only if the job failed before it wrote anything


def write_model_directory(
    model: SideModel, directory: ModelDirectory, precision: Precision | None, hardware: Hardware | None
) -> None:
    """Export a model, write all of its files atomically, and print a summary.

    Args:
        model: The trained or edited model.
        directory: The directory to write.
        precision: The requested precision, or None for the fastest that passes verification.
        hardware: The target hardware, or None for this machine's.
    """
    model_path = directory.path / _MODEL_NAME
    page_path = directory.path / _PAGE_NAME
    card, files = serialize_model_files(model, model_path, precision, hardware, None)
    model.metadata.asked = (precision, card.hardware)
    report = build_report_document(model.metadata.report, card)
    files[directory.path / CHECKPOINT_NAME] = model.serialize_checkpoint()
    files[page_path] = render_model_page(
        card, model.patches, summarize_model(model, card, _MAX_PAGE_LIST_LENGTH)
    ).encode()
    files[directory.path / _REPORT_NAME] = json.dumps(report, indent=2).encode()
    write_files(mark_model_files(files, directory.job_id))
    for name, value in summarize_model(model, card, _MAX_PRINTED_LIST_LENGTH).items():
        print(escape_control_characters(f"{name:<35} {value}"))
    print(f"Wrote {model_path}, with its gallery, checkpoint and {page_path}.")


def write_trained_model(command: str, options: Namespace, create_model: Callable[[Path], SideModel]) -> None:
    """Create a model from the images `options.data`, and write it to the directory `options.output`.

    Args:
        command: The command's name.
        options: Its parsed options, which identify the job.
        create_model: Trains the model, given a work directory from which an interrupted run resumes.

    Raises:
        OutputError: The output directory is inside the data, or as for `open_model_directory`.
    """
    path: Path = options.output
    if path.resolve().is_relative_to(options.data.resolve()):
        raise OutputError(f"-o {path} is inside the data, where it would be read as a class. Choose another -o.")
    # Defaults are omitted, so that a new option changes no job.
    settings = {
        name: str(value)
        for name, value in vars(options).items()
        if name not in _NON_IDENTIFYING_OPTIONS and value != options.parser.get_default(name)
    }
    with open_model_directory(path, command, options.data, settings, overwrite=options.overwrite) as directory:
        work_directory = path / _WORK_DIRECTORY_NAME
        try:
            write_model_directory(create_model(work_directory), directory, options.precision, options.hardware)
            shutil.rmtree(work_directory)  # only after success: an interrupted run resumes from it
        finally:
            with suppress(OSError):
                work_directory.rmdir()  # succeeds only if there is no progress to resume from


@contextmanager
def open_model_for_editing(
    command: str, source: Path, output_directory: Path, *, overwrite: bool
) -> Iterator[tuple[SideModel, ModelDirectory]]:
    """Yield the model of a checkpoint or model directory, and the locked directory for its edited copy.

    All edits of one checkpoint by one command are the same job, since each can be repeated from that checkpoint.

    Raises:
        OutputError: The edited model would overwrite that checkpoint, or as for `open_model_directory`.
    """
    checkpoint_path = source / CHECKPOINT_NAME if source.is_dir() else source
    if checkpoint_path.resolve() == (output_directory / CHECKPOINT_NAME).resolve():
        raise OutputError(
            f"-o {output_directory} would overwrite {checkpoint_path}, and an edit cannot be undone without it. "
            "Choose another -o."
        )
    with open_model_directory(output_directory, command, checkpoint_path, overwrite=overwrite) as directory:
        yield load(checkpoint_path), directory


def write_edited_model(model: SideModel, directory: ModelDirectory, hardware: Hardware | None) -> None:
    """Write a model directory with the settings of the last export, unless `hardware` differs from its target."""
    previous_precision, previous_hardware = model.metadata.asked
    previous_hardware = previous_hardware or next(reversed(model.metadata.checked), None)
    if hardware in (None, previous_hardware):
        write_model_directory(model, directory, previous_precision, previous_hardware)
    else:
        write_model_directory(model, directory, None, hardware)
