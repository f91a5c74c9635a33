"""The time to render one explanation, and to write, open and filter the report of a large run."""

import json
import shutil
import statistics
from pathlib import Path

import sdk
from benchmarks.harness.concepts import explain_concepts
from benchmarks.harness.datasets import list_images
from benchmarks.harness.models import train_reference_model
from benchmarks.harness.options import Options
from benchmarks.harness.processes import run_command
from benchmarks.harness.reporting import print_metric
from benchmarks.harness.requirements import check_installed
from benchmarks.harness.timing import measure_seconds

# Selects the next class, and returns the milliseconds until the layout is complete.
_FILTER_SCRIPT = """select => {
    const start = performance.now();
    select.selectedIndex = (select.selectedIndex + 1) % select.length;
    for (const type of ["input", "change"]) select.dispatchEvent(new Event(type, {bubbles: true}));
    document.body.offsetHeight;
    return performance.now() - start;
}"""


def run_benchmark(options: Options) -> None:
    files, dataset = train_reference_model(options)
    explainer = sdk.Explainer(files.onnx_path, "cpu")
    report_rendering(options, explainer)
    record_count = options.select(100_000, 100)
    records_path = options.work_directory / "report.jsonl"
    page_path = records_path.with_suffix(".html")
    write_records(explainer, dataset.test_directory, records_path, record_count)
    arguments = (
        "report",
        records_path,
        "-o",
        page_path,
        "--images",
        dataset.test_directory,
        "--model",
        files.onnx_path,
    )
    seconds = measure_seconds(run_command, *arguments)
    print_metric(
        f"a report of {record_count:,} records, {page_path.stat().st_size / 1e6:.1f} MB: writing", seconds, "s"
    )
    if not shutil.which("chromium"):
        print("Not run: the measurements that need chromium, which is not on PATH.")
    elif check_installed("playwright"):
        report_browser(page_path)


def report_rendering(options: Options, explainer: sdk.Explainer) -> None:
    paths = list_images(options.data_directory / "coco40")
    explanations = {
        "SIDE": list(explainer.explain_many(paths[: options.select(31, 2)])),
        "EEAC": [explain_concepts(options, explainer, path) for path in paths[: options.select(7, 2)]],
    }
    output_path = options.work_directory / "explanation.png"
    for name, (first, *others) in explanations.items():
        first.render()  # loads the fonts
        render_seconds = statistics.median(measure_seconds(explanation.render) for explanation in others)
        save_seconds = statistics.median(measure_seconds(explanation.save, output_path) for explanation in others)
        print_metric(f"one {name} explanation: rendering", 1000 * render_seconds, "ms", ("<", 50))
        print_metric("  with writing a PNG file", 1000 * save_seconds, "ms", ("<", 50))


def write_records(explainer: sdk.Explainer, directory: Path, path: Path, record_count: int) -> None:
    """Explain a directory, and append copies of its records up to `record_count`."""
    path.unlink(missing_ok=True)
    sdk.explain_folder(explainer, directory, path)
    records = list(sdk.read_rows(path))
    with path.open("a") as file:
        for index in range(record_count - len(records)):
            record = records[index % len(records)]
            # The copies rank last, so that the records shown with images are real ones.
            changes = {"status": "decided", "score": 1.0, "path": f"{index}/{record['path']}"}
            file.write(json.dumps(record | changes) + "\n")


def report_browser(page_path: Path) -> None:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        print_metric("  opening", measure_seconds(page.goto, page_path.resolve().as_uri()), "s")
        latencies = [page.locator("select#class").evaluate(_FILTER_SCRIPT) for _ in range(7)]
        print_metric("  filtering and layout", statistics.median(latencies), "ms")
