"""`write_report`: selects the report for a stored run, explanation or model, and writes it."""

from pathlib import Path

from sdk.core.files import PathLike, write_files
from sdk.core.outputs import check_not_input, check_replaceable
from sdk.core.progress import track_progress
from sdk.errors import InvalidArgumentError, ModelError, RecordError, SidelightError, summarize_error
from sdk.imaging.decoding import read_image
from sdk.reports.box_overlay import encode_annotated_frame
from sdk.reports.model_page import render_model_file_page
from sdk.reports.run_page import render_run_page
from sdk.reports.source_images import pair_with_images
from sdk.results.loading import load
from sdk.results.paths import check_run_output, get_figure_path
from sdk.results.records import read_rows
from sdk.runtimes.selection import ENGINE_SUFFIXES


def write_report(
    source: PathLike,
    output: PathLike,
    images: PathLike | None = None,
    model: PathLike | None = None,
    *,
    bit_depth: int | None = None,
    gallery: bool = True,
    overwrite: bool = False,
) -> None:
    """Write a report from stored results or from a model file.

    Args:
        source: A run (`.jsonl`, `.parquet` or an output directory), a `.json` explanation, or a SIDE model file.
        output: An `.html` file. An explanation can also be written as `.png` or `.jpg`, and a run as a directory
            with one figure for each image or frame.
        images: The directory, video or image that was explained. Without it, the report shows no images.
        model: The SIDE model file that made the results. Its companion provides the training patches.
        bit_depth: The bit depth of 16-bit images, if neither they nor their records state one.
        gallery: Whether to show training patches. If false, the report contains no training image.
        overwrite: Replace files that are not earlier reports or figures.

    Raises:
        InvalidArgumentError: An input path does not exist, or `source` cannot be written in the format of `output`.
        OutputError: `output` is one of the input files, or would replace a file that Sidelight did not write.
        RecordError: The records are corrupt, or come from more than one model or method.
        ModelError: The model file is corrupt, or has no SIDE head.
        ImageError: `images` contains none of the explained images.
    """
    source_path = Path(source)
    output_path = Path(output)
    images_path = None if images is None else Path(images)
    for name, path in {"source": source_path, "images": images_path, "model": model}.items():
        if path:
            _check_input_path(name, Path(path), output_path)

    if source_path.suffix.lower() == ".json":
        check_replaceable([output_path], overwrite=overwrite)
        explanation = load(source_path, images_path, model, bit_depth=bit_depth)
        image_name = images_path.name if images_path else None
        model_name = Path(model).name if model else None
        figure = explanation.encode(output_path.suffix, gallery=gallery, image_name=image_name, model_name=model_name)
        write_files({output_path: figure})
    elif output_path.suffix.lower() == ".html":
        check_replaceable([output_path], overwrite=overwrite)
        page = _render_page(source_path, images_path, model, bit_depth, gallery)
        write_files({output_path: page.encode(errors="replace")})  # a file name need not be valid UTF-8
    elif _is_model_file(source_path) or (output_path.suffix and not output_path.is_dir()):
        raise InvalidArgumentError(f"`output=` must end in .html for a report of {source_path}, got {output_path}.")
    elif images_path is None:
        raise InvalidArgumentError("The figures of a run need its images. Pass the directory or video as `images=`.")
    else:
        _write_figures(source_path, output_path, images_path, model if gallery else None, bit_depth, overwrite)


def _check_input_path(name: str, path: Path, output_path: Path) -> None:
    if not path.exists():
        raise InvalidArgumentError(f"There is no file or directory {path}. Check the {name} path.")
    check_not_input(output_path, [path])


def _is_model_file(path: Path) -> bool:
    return path.suffix.lower() in (".onnx", *ENGINE_SUFFIXES)


def _render_page(
    source_path: Path, images_path: Path | None, model: PathLike | None, bit_depth: int | None, gallery: bool
) -> str:
    is_model = _is_model_file(source_path)
    try:
        if is_model:
            return render_model_file_page(source_path, gallery)
        return render_run_page(source_path, images_path, model, bit_depth, gallery)
    except SidelightError:
        raise
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        error_class = ModelError if is_model else RecordError
        raise error_class(f"{source_path} is corrupt ({summarize_error(error)}). Write it again.") from error


def _write_figures(
    run_path: Path,
    output_directory: Path,
    images_path: Path,
    model: PathLike | None,
    bit_depth: int | None,
    overwrite: bool,
) -> None:
    check_run_output(images_path, output_directory)
    figure_paths = (get_figure_path(output_directory, row) for row in read_rows(run_path) if "error" not in row)
    check_replaceable(figure_paths, overwrite=overwrite)
    records = (record for record in read_rows(run_path) if "error" not in record)
    for image_records, image in track_progress(pair_with_images(records, images_path), "Drawing"):
        record = image_records[0]
        if "box_index" in record:
            pixels = read_image(image, bit_depth=record.get("bit_depth", bit_depth)).pixels
            figure = encode_annotated_frame([(load(row, pixels), row.get("track")) for row in image_records], pixels)
        else:
            figure = load(record, image, model, bit_depth=bit_depth).encode(".png")
        write_files({get_figure_path(output_directory, record): figure})
