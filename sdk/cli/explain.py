"""`sidelight explain`: one image, a directory or a video, in this process or on a Ray cluster."""

import sys
from argparse import Namespace
from collections.abc import Mapping, Set
from pathlib import Path
from typing import TYPE_CHECKING

import sdk
from sdk.cli import arguments
from sdk.errors import InvalidArgumentError

if TYPE_CHECKING:
    from sdk.explainer import MethodSpec


def add_parser(commands: arguments.Subparsers) -> None:
    """Add the command and its options."""
    summary = "explain an image, a directory of images or a video"
    parser = arguments.add_command(commands, "explain", run_explain, summary, {"address": "--ray"})
    arguments.add_model_options(parser)
    parser.add_argument("input", type=Path, help="an image, a directory or a video")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        help="for an image: .png, .jpg, .html or .json; for a directory or a video: .jsonl, .parquet, .html or a "
        "directory of rendered images; for a video also .mp4",
    )
    arguments.add_overwrite_option(parser)
    arguments.add_gallery_option(parser)
    parser.add_argument(
        "--every",
        type=arguments.parse_positive_int,
        metavar="N",
        help="explain every Nth frame (default: 1; for EEAC, 30)",
    )
    parser.add_argument(
        "--boxes", type=Path, metavar="FILE", help="explain a detector's boxes: COCO results (.json) or a MOT CSV file"
    )
    parser.add_argument("--target", help="the class to explain (default: the top class)")
    parser.add_argument("--masks", type=Path, help="your own concepts for EEAC: a label map (.png) or masks (.npy)")

    group = parser.add_argument_group("Ray cluster")
    group.add_argument(
        "--ray", nargs="?", const="", metavar="ADDRESS", help="run on Ray (default: RAY_ADDRESS, or a local cluster)"
    )
    group.add_argument(
        "--workers",
        type=arguments.parse_positive_int,
        help="worker processes (default: as many as fit), each with --threads cores (default: 1)",
    )
    group.add_argument("--gpus", type=float, help="each worker's fraction of a GPU, such as 1 or 0.5 (default: none)")
    arguments.add_method_options(parser)


def run_explain(options: Namespace) -> int:
    """Explain the input, and return 1 if every image of a run failed."""
    _check_options(options)
    method = arguments.get_method_spec(options)
    if options.ray is not None:
        return _print_summary(options.output, _explain_on_cluster(options, method))
    with arguments.create_explainer(options) as explainer:
        if not _is_run(options):
            _explain_image(explainer, options, method)
        elif not options.output:
            return _print_records(explainer, options, method)
        else:
            return _print_summary(options.output, _write_run(explainer, options, method))
    return 0


def _is_video(path: Path) -> bool:
    from sdk.imaging.video import VIDEO_SUFFIXES

    return path.is_file() and path.suffix.lower() in VIDEO_SUFFIXES


def _is_run(options: Namespace) -> bool:
    """Return whether the result is a sequence of records, not a single explanation."""
    writes_records = options.output is not None and options.output.suffix.lower() in (".jsonl", ".parquet")
    return writes_records or bool(options.boxes) or options.input.is_dir() or _is_video(options.input)


def _check_options(options: Namespace) -> None:
    """Reject conflicting options before the model is loaded."""
    if not options.input.exists():
        raise InvalidArgumentError(f"There is no file or directory {options.input}. Check the path.")
    if options.masks and options.boxes:
        raise InvalidArgumentError("--masks applies to a whole image, and cannot be combined with --boxes.")
    if options.masks and _is_run(options):
        raise InvalidArgumentError("--masks applies to one image, with a .png, .jpg, .html or .json output.")
    if options.every and not _is_video(options.input):
        raise InvalidArgumentError(f"--every counts the frames of a video, and {options.input} is not one.")
    _check_ray_options(options)
    if options.output:
        _check_output(options)
    elif sys.__stdout__ is None:
        raise InvalidArgumentError("stdout is closed, so the results would be lost. Pass -o.")


def _check_ray_options(options: Namespace) -> None:
    if options.ray is None:
        if options.workers or options.gpus:
            raise InvalidArgumentError("--workers and --gpus are options of --ray. Add --ray.")
    elif not (options.output and options.input.is_dir()):
        raise InvalidArgumentError("--ray takes a directory of images and -o.")
    elif options.device != "auto" or options.runtime:
        raise InvalidArgumentError("--ray takes --gpus instead of --device and --runtime.")


def _check_output(options: Namespace) -> None:
    from sdk.core.outputs import check_not_input, check_replaceable
    from sdk.methods.base import check_explanation_suffix
    from sdk.results.paths import check_run_output

    if _is_run(options):
        video_suffixes = (".mp4",) if _is_video(options.input) else ()
        check_run_output(options.input, options.output, video_suffixes)
        return
    check_not_input(options.output, [options.input, options.masks])
    check_explanation_suffix(options.output.suffix)
    check_replaceable([options.output], overwrite=options.overwrite)


def _explain_image(explainer: "sdk.Explainer", options: Namespace, method: "MethodSpec") -> None:
    from sdk.core.files import write_files

    explanation = explainer.explain(options.input, method, target=options.target, masks=options.masks)
    if options.output:
        content = explanation.encode(
            options.output.suffix, gallery=options.gallery, image_name=options.input.name, model_name=options.model.name
        )
        write_files({options.output: content})
    print(explanation)


def _write_run(explainer: "sdk.Explainer", options: Namespace, method: "MethodSpec") -> Mapping[str, int]:
    if _is_video(options.input):
        return sdk.explain_video(
            explainer,
            options.input,
            options.output,
            method,
            target=options.target,
            every=options.every,
            boxes=options.boxes,
            gallery=options.gallery,
            overwrite=options.overwrite,
        )
    return sdk.explain_folder(
        explainer,
        options.input,
        options.output,
        method,
        target=options.target,
        boxes=options.boxes,
        gallery=options.gallery,
        overwrite=options.overwrite,
    )


def _explain_on_cluster(options: Namespace, method: "MethodSpec") -> Mapping[str, int]:
    cluster = sdk.Cluster(options.ray or None, options.workers, options.threads or 1, options.gpus or 0)
    return sdk.explain_on_ray(
        options.model,
        options.input,
        options.output,
        method,
        target=options.target,
        boxes=options.boxes,
        bit_depth=options.bit_depth,
        cluster=cluster,
        gallery=options.gallery,
        overwrite=options.overwrite,
    )


def _print_records(explainer: "sdk.Explainer", options: Namespace, method: "MethodSpec") -> int:
    """Print a run's records, and return the exit status."""
    from sdk.jobs.directory import create_directory_job
    from sdk.jobs.output import Job
    from sdk.jobs.video import VideoJob
    from sdk.results.records import encode_record

    job: Job
    if _is_video(options.input):
        job = VideoJob(explainer, options.input, method, options.target, options.every, options.boxes)
    else:
        job = create_directory_job(explainer, options.input, method, options.target, options.boxes)
    outcomes = set()
    for record in job.iterate_records():
        sys.stdout.write(encode_record(record).decode())
        outcomes.add("failed" if "error" in record else "explained")
    return _get_exit_status(outcomes)


def _print_summary(output: Path, counts: Mapping[str, int]) -> int:
    """Print what a run wrote, and return the exit status."""
    written = str(output)
    if output.suffix.lower() == ".html":
        written += f" and {output.with_suffix('.jsonl')}"
    outcomes = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    print(f"Wrote {written}: {outcomes or '0 explained'}.")
    return _get_exit_status(counts.keys())


def _get_exit_status(outcomes: Set[str]) -> int:
    if "failed" not in outcomes or outcomes & {"explained", "done before"}:
        return 0
    print("sidelight: every image failed. The `error` field of each row has the cause.", file=sys.stderr)
    return 1
