"""`sidelight export`: wraps `export.to_onnx`."""

from argparse import Namespace
from pathlib import Path

from export.cli.arguments import (
    add_classifier_options,
    add_model_file_options,
    get_classifier_description,
    require_extra,
)
from sdk.cli.arguments import Subparsers, add_bit_depth_option, add_command, add_overwrite_option
from sdk.errors import InvalidArgumentError

# Here the library's `output` is the field of `sdk.Classifier`. `to_onnx` calls the file to write `path`.
_FLAG_ALIASES = {"output": "--scores", "path": "-o"}


def add_parser(commands: Subparsers) -> None:
    """Add the command and its options."""
    parser = add_command(commands, "export", run_export, "write a model file with a card", _FLAG_ALIASES)
    parser.add_argument(
        "source", help="a checkpoint, an .onnx classifier, a timm or Hugging Face name, or torchvision:NAME"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, help="the .onnx file to write")
    add_overwrite_option(parser)
    add_bit_depth_option(parser)
    parser.add_argument("--calibration", type=Path, help="images on which to calibrate and verify a precision")
    add_model_file_options(parser)
    add_classifier_options(parser)


def run_export(options: Namespace) -> None:
    """Export a checkpoint or a classifier, and print a summary of its card."""
    with require_extra("onnx"):
        from export.exporters.model_file import serialize_model_files
        from sdk.core.files import write_files
        from sdk.core.outputs import mark_model_files
        from sdk.models.classifier import Classifier

    job_id = _check_output(options)
    source = options.source
    description = get_classifier_description(options)
    if Path(source).suffix != ".safetensors":
        source = Classifier(source, output=description.pop("scores", None), **description)
    elif description:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in description)
        raise InvalidArgumentError(f"A checkpoint states its own labels, size and preprocessing. Remove {flags}.")
    card, files = serialize_model_files(
        source, options.output, options.precision, options.hardware, options.calibration
    )
    write_files(mark_model_files(files, job_id))
    print(f"Wrote {options.output}: {len(card.labels)} labels, {card.precision}, for the {card.hardware.upper()}.")


def _check_output(options: Namespace) -> str:
    """Check that the model file and its companion may be written, and return the job's identifier."""
    from sdk.core.outputs import check_not_input, check_replaceable, compute_job_id, read_job_id
    from sdk.models.companion import get_companion_path

    output_path: Path = options.output
    check_not_input(output_path, [options.source])
    job_id = compute_job_id("export", options.source, output_path)
    if output_path.suffix != ".onnx":
        return job_id  # the export reports it
    checkpoint_path = output_path.with_suffix(".safetensors")
    if Path(options.source).resolve() == checkpoint_path.resolve():
        job_id = read_job_id(checkpoint_path) or job_id  # the model file of a model directory remains part of it
    check_replaceable([output_path, get_companion_path(output_path)], job_id, overwrite=options.overwrite)
    return job_id
