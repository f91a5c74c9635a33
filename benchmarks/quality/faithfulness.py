"""Whether SIDE's regions carry the contributions that are printed beside them.

Regions: the first region of the predicted class is painted gray, or shown alone on gray with a margin of one cell.
The fraction of its prototype's activation that is lost, or kept, is capped at 1 for each image.

Curves: pixels are inserted into a blurred image, or deleted to gray, in the order of a heat map. The metric is the
area under the predicted class's softmax score. Every method explains the same model and class.
"""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter
from scipy import integrate, ndimage, special

import export
import sdk
from benchmarks.baselines.bare_model import BareSession
from benchmarks.baselines.class_activation_maps import ONE_PASS_METHODS, compute_class_activation_maps
from benchmarks.harness.caching import compute_key, load_or_compute
from benchmarks.harness.datasets import list_images, load_dataset, sample_images
from benchmarks.harness.models import (
    TORCH_DEVICE,
    ModelFiles,
    get_backbone_name,
    get_first_evidence,
    load_torch_model,
    open_explainer,
    run_torch_model,
    train_model,
)
from benchmarks.harness.options import Options
from benchmarks.harness.reporting import print_heading, print_metric, print_percentage
from benchmarks.harness.requirements import check_installed

GRAY = np.uint8(128)
STEP_COUNT = 8
BLUR_FRACTION = 1 / 16  # the Gaussian's standard deviation over the edge length, as in EEAC's fill="blur"

LogitFunction = Callable[[np.ndarray], np.ndarray]
"""From uint8 [batch, height, width, 3] to logits [batch, classes]."""


def run_benchmark(options: Options) -> None:
    for name in options.datasets:
        dataset = load_dataset(options, name)
        files = train_model(options, dataset)
        explainer = open_explainer(options, files.onnx_path)
        paths = list_images(dataset.test_directory)
        print_heading(f"{dataset.name}, {get_backbone_name(options)}, {explainer.card.precision}")
        report_regions(files, explainer, sample_images(paths, options.image_count))
        if name == "tiles":
            report_defects(options, files, explainer, paths)
        report_curves(options, files, explainer, sample_images(paths, options.curve_image_count))


def measure_images(directory: Path, paths: list[Path], measure_image: Callable[[Path], dict]) -> list[dict]:
    """Return each image's result, cached in `directory`."""
    return [load_or_compute(directory / path.parent.name / f"{path.name}.json", measure_image, path) for path in paths]


def report_regions(files: ModelFiles, explainer: sdk.Explainer, paths: list[Path]) -> None:
    results = measure_images(files.directory / "regions", paths, functools.partial(measure_region, explainer))
    print_percentage("images with evidence for the predicted class", map(bool, results))
    results = [result for result in results if result]
    print_percentage("first region: area", [result["area"] for result in results], ("<=", 15))
    print_percentage("  painted gray: contribution lost", [result["lost"] for result in results], (">=", 70))
    print_percentage("  alone, with a margin: contribution kept", [result["kept"] for result in results], (">=", 80))


def measure_region(explainer: sdk.Explainer, path: Path) -> dict[str, float]:
    """Return the first region's `area`, `lost` and `kept`, or nothing if no prototype is active."""
    pixels = sdk.preprocess_image(path, explainer.card.preprocessing)
    evidence = get_first_evidence(explainer.explain(pixels))
    if evidence is None or not evidence.activation:
        return {}
    mask = evidence.mask
    cell_size = np.rint(np.divide(mask.shape, explainer.card.side.grid)).astype(int)
    dilated_mask = ndimage.maximum_filter(mask, 2 * cell_size + 1)
    occluded = explainer.explain(np.where(mask[..., None], GRAY, pixels))
    isolated = explainer.explain(np.where(dilated_mask[..., None], pixels, GRAY))
    return {
        "area": mask.mean(),
        "lost": min(1 - occluded.prototypes[evidence.prototype] / evidence.activation, 1),
        "kept": min(isolated.prototypes[evidence.prototype] / evidence.activation, 1),
    }


def report_defects(options: Options, files: ModelFiles, explainer: sdk.Explainer, paths: list[Path]) -> None:
    measure_image = functools.partial(measure_defect, explainer, options.data_directory / "tiles/masks")
    defect_paths = sample_images([path for path in paths if path.parent.name != "free"], options.image_count)
    results = [result for result in measure_images(files.directory / "defects", defect_paths, measure_image) if result]
    print_percentage("correct predictions: first region touches the defect", [r["hit"] for r in results], (">=", 90))
    print_percentage("  the same region, shifted at random, does", [result["chance"] for result in results])


def measure_defect(explainer: sdk.Explainer, mask_directory: Path, path: Path) -> dict[str, float]:
    """Return `hit` and its `chance` level, or nothing if the prediction is wrong or no defect is annotated."""
    explanation = explainer.explain(path)
    defect = np.asarray(Image.open(mask_directory / path.parent.name / f"{path.stem}.png").convert("L")) > 127
    if explanation.label != path.parent.name or not defect.any():
        return {}
    evidence = get_first_evidence(explanation)
    mask = evidence.mask if evidence else np.zeros_like(defect)
    shifts = np.random.default_rng(0).integers(mask.shape, size=(32, 2))
    chance = np.mean([np.roll(mask, shift, (0, 1))[defect].any() for shift in shifts])
    return {"hit": mask[defect].any(), "chance": chance}


def report_curves(options: Options, files: ModelFiles, explainer: sdk.Explainer, paths: list[Path]) -> None:
    peer_names = ONE_PASS_METHODS if check_installed("pytorch_grad_cam") else ()
    model = load_torch_model(files)
    compute_logits = create_logit_function(options, files, model)
    measure_image = functools.partial(measure_curves, explainer, model, compute_logits, peer_names)
    cache_directory = files.directory / f"curves-{compute_key(TORCH_DEVICE, peer_names, STEP_COUNT)}"
    results = measure_images(cache_directory, paths, measure_image)
    differences = {}
    for name in results[0]:
        insertion, deletion = np.array([result[name] for result in results]).T
        differences[name] = insertion - deletion
        title = f"{name}: insertion {100 * insertion.mean():.1f} minus deletion {100 * deletion.mean():.1f}"
        print_percentage(title, differences[name])
    if not peer_names:
        return
    if differences["GradCAM"].mean() > 0:
        print_metric("SIDE over GradCAM", differences["SIDE"].mean() / differences["GradCAM"].mean(), "×", (">=", 1.25))
    best_name = max(peer_names, key=lambda name: differences[name].mean())
    print_percentage(f"SIDE minus the best peer, {best_name}", differences["SIDE"] - differences[best_name], (">=", 0))


def create_logit_function(options: Options, files: ModelFiles, model: export.SideModel) -> LogitFunction:
    """Score perturbed images with the PyTorch model if it is on CUDA, and otherwise with the model file."""
    if TORCH_DEVICE == "cuda":
        print("The curves are scored by the PyTorch model on CUDA.")
        return lambda pixels: run_torch_model(model, pixels)[0].float().cpu().numpy()
    return BareSession(files.onnx_path, options.threads).compute_logits


def measure_curves(
    explainer: sdk.Explainer,
    model: export.SideModel,
    compute_logits: LogitFunction,
    peer_names: tuple[str, ...],
    path: Path,
) -> dict[str, list[float]]:
    """Return the insertion and deletion areas of SIDE and of each peer."""
    pixels = sdk.preprocess_image(path, explainer.card.preprocessing)
    explanation = explainer.explain(pixels)
    class_index = explainer.card.labels.index(explanation.label)
    heatmaps = {"SIDE": [explanation.heatmap()]}
    if peer_names:
        heatmaps |= compute_class_activation_maps(model, pixels, [class_index], peer_names)

    def compute_scores(images: np.ndarray) -> np.ndarray:
        return special.softmax(compute_logits(images), 1)[:, class_index]

    blurred = np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(BLUR_FRACTION * max(pixels.shape))))
    full_score, blurred_score, gray_score = compute_scores(np.stack([pixels, blurred, np.full_like(pixels, GRAY)]))
    areas = {}
    areas_by_ranking: dict[bytes, list[float]] = {}
    for name, (heatmap,) in heatmaps.items():
        steps = rank_pixels(heatmap)
        ranking = steps.tobytes()
        if ranking not in areas_by_ranking:
            masks = (steps < np.arange(1, STEP_COUNT)[:, None, None])[..., None]
            images = np.concatenate([np.where(masks, pixels, blurred), np.where(masks, GRAY, pixels)])
            insertion, deletion = np.split(compute_scores(images), 2)
            curves = [[blurred_score, *insertion, full_score], [full_score, *deletion, gray_score]]
            areas_by_ranking[ranking] = integrate.trapezoid(curves, dx=1 / STEP_COUNT).tolist()
        areas[name] = areas_by_ranking[ranking]
    return areas


def rank_pixels(heatmap: np.ndarray) -> np.ndarray:
    """Return the step, from 0, at which each pixel is inserted or deleted. All steps have equal areas.

    Rectified maps are zero over much of the image. A blurred copy breaks those ties, so that the ranking grows outward
    from the evidence and not row by row.
    """
    blurred = ndimage.gaussian_filter(heatmap.astype(np.float64), 2 * BLUR_FRACTION * max(heatmap.shape))
    order = np.lexsort((-blurred.ravel(), -heatmap.ravel()))
    return (np.argsort(order) * STEP_COUNT // heatmap.size).astype(np.uint8).reshape(heatmap.shape)
