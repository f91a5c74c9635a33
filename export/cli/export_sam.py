"""`sidelight export-sam`: wraps `export.export_sam`."""

from argparse import Namespace
from pathlib import Path

from export.cli.arguments import add_hardware_option, require_extra
from sdk.cli.arguments import Subparsers, add_command, add_overwrite_option


def add_parser(commands: Subparsers) -> None:
    """Add the command and its options."""
    parser = add_command(commands, "export-sam", run_export_sam, "write the segmenter that EEAC uses", {"folder": "-o"})
    parser.add_argument(
        "source", nargs="?", help="a Hugging Face name or a segment-anything .pth (default: facebook/sam2.1-hiera-tiny)"
    )
    parser.add_argument("-o", "--output", type=Path, help="the directory to write (default: the cache that EEAC reads)")
    add_overwrite_option(parser)
    add_hardware_option(parser)


def run_export_sam(options: Namespace) -> None:
    """Export the segmenter, and print its directory."""
    with require_extra("train"):
        from export.exporters.sam import export_sam
        from export.exporters.sam_checkpoints import DEFAULT_SAM

    source = options.source or DEFAULT_SAM
    if options.output and not options.overwrite:  # the cache is Sidelight's own, and holds the last export
        _check_same_segmenter(source, options.output)
    directory = export_sam(source, options.output, options.hardware)
    print(f"Wrote the segmenter to {directory}.")


def _check_same_segmenter(source: str, output_directory: Path) -> None:
    from sdk.core.outputs import check_replaceable
    from sdk.methods.eeac.segmentation.segmenter import SegmenterCard
    from sdk.models.card_search import find_card

    for path in (output_directory / "encoder.onnx", output_directory / "decoder.onnx"):
        card = find_card(path, SegmenterCard)
        if card is None or card.name != Path(source).name:
            check_replaceable([path], job_id=None)
