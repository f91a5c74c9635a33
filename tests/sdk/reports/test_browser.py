"""Tests of the HTML pages in Chromium, with the network disabled."""

import io
import json
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import sdk
from sdk.cli import main
from sdk.rendering.figure import DISPLAY_EDGE_LENGTH
from tests import videos

HTML_INJECTION = '"><img src=x onerror="document.title=1"><!-- <script>'


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def open_page(browser):
    context = browser.new_context(offline=True, viewport={"width": 1400, "height": 900})
    error_messages = []

    def open_page(path):
        page = context.new_page()
        page.on("pageerror", error_messages.append)
        page.on("console", lambda message: error_messages.append(message.text))
        page.on("request", lambda request: request.url == path.as_uri() or error_messages.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert error_messages == []


def take_screenshot(element):
    return np.asarray(Image.open(io.BytesIO(element.screenshot())).convert("L")).astype(int)


@pytest.mark.parametrize("method", ["side", "eeac"])
def test_explanation_page_highlights_region_on_hover_and_focus(open_page, explainer, sample_image, tmp_path, method):
    masks = np.indices(sample_image.shape[:2])[1] // 60 if method == "eeac" else None
    evidence_counts = [len(explainer.explain(sample_image, target=label).evidence) for label in explainer.card.labels]
    target = int(np.argmax(evidence_counts)) if method == "side" else 0
    explanation = explainer.explain(sample_image, method, target=target, masks=masks)
    explanation.save(tmp_path / "explanation.html")
    page = open_page(tmp_path / "explanation.html")
    image_element = page.locator(".image").first
    baseline = take_screenshot(image_element)
    for index, action in enumerate([lambda: page.keyboard.press("Tab"), page.locator("#row2").hover]):
        action()
        is_highlighted = take_screenshot(image_element) > 0.8 * baseline
        rows, columns = np.nonzero(is_highlighted[:-1, :-1])  # a fractional size adds a line of the background
        highlighted_box = (
            np.percentile([columns, rows], [0.5, 99.5], axis=1).ravel() * sample_image.shape[1] / baseline.shape[1]
        )
        np.testing.assert_allclose(
            highlighted_box, (explanation.concepts if masks is not None else explanation.evidence)[index].box, atol=3
        )


@pytest.fixture(scope="module")
def run_directory(explainer, toy_images, tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    (root / "images").mkdir()
    for index, path in enumerate(toy_images):
        shutil.copy(path, root / f"images/{index:02}.png")
    Image.new("RGB", (50, 50), "grey").save(root / f"images/{HTML_INJECTION}.png")
    (root / f"images/broken {HTML_INJECTION}.jpg").write_text("no image")
    sdk.explain_folder(explainer, root / "images", root / "day.html")
    return root


def read_column(page, number):
    return page.locator(f"#rows tbody td:nth-child({number})").all_text_contents()


def test_run_page_sorts_errors_and_uncertain_records_first_and_escapes_names(open_page, run_directory):
    page = open_page(run_directory / "day.html")
    records = list(sdk.read_rows(run_directory / "day.jsonl"))
    records.sort(key=lambda record: ("error" not in record, record.get("status") == "decided", record.get("score")))
    assert read_column(page, 2) == [record["path"] for record in records]
    assert HTML_INJECTION in records[0]["path"]
    assert page.locator("#rows image").count() == len(records) - 1
    assert page.title() == "Explanations in day.jsonl"


def test_run_page_supports_keyboard_filtering(open_page, run_directory, side_file, tmp_path):
    arguments = [
        run_directory / "day.jsonl",
        "-o",
        tmp_path / "day.html",
        "--images",
        run_directory / "images",
        "--model",
        side_file,
    ]
    assert main(["report", *map(str, arguments)]) == 0
    page = open_page(tmp_path / "day.html")
    records = [record for record in sdk.read_rows(run_directory / "day.jsonl") if record.get("label") == "tanker"]
    for key in ("Tab", "Enter", "Tab", "t", "a", "n"):
        page.keyboard.press(key)
    assert sorted(read_column(page, 2)) == sorted(record["path"] for record in records)
    evidence_items = [
        evidence for record in records for evidence in record["evidence"] if evidence["label"] == "tanker"
    ]
    contribution_sums = Counter()
    for evidence in evidence_items:
        contribution_sums[evidence["prototype"]] += evidence["contribution"]
    ((top_prototype, top_sum),) = contribution_sums.most_common(1)
    first_chip = page.locator("#classes .chip").first
    expect(first_chip).to_have_text(f"{top_sum / len(records):+.2f} prototype {top_prototype}")
    expect(first_chip.locator("svg").first).to_be_visible()

    for key in ("Tab", "d"):
        page.keyboard.press(key)
    assert read_column(page, 5) == ["decided"] * sum(record["status"] == "decided" for record in records)
    for key in ("Tab", "Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("dialog h2")).to_have_text(read_column(page, 2)[0])
    page.keyboard.press("Escape")
    expect(page.locator("#rows a").first).to_be_focused()


def test_run_page_opens_row_into_explanation(open_page, run_directory, explainer):
    page = open_page(run_directory / "day.html")
    explanation = explainer.explain(run_directory / "images/00.png")
    page.locator("#rows tr", has_text="00.png").locator("svg").click()
    image_view = page.locator(".columns > svg")
    assert image_view.bounding_box()["width"] > 500
    evidence = [item for item in explanation.evidence if item.label == explanation.label]
    first_item = page.locator(".item").first
    expect(first_item).to_contain_text(f"{evidence[0].contribution:+.2f} {evidence[0].title}")
    assert first_item.locator(".patches svg").count() == len(explainer.gallery[evidence[0].prototype]) > 0
    first_item.hover()
    script = "group => { const { x, y, width, height } = group.getBBox(); return [x, y, x + width, y + height]; }"
    drawn_box = image_view.locator("g:not(.dimmed)").evaluate(script)
    scale = DISPLAY_EDGE_LENGTH / max(explanation.view.size)
    np.testing.assert_allclose(drawn_box, np.multiply(evidence[0].box, scale), atol=2)
    expect(page.locator(".source")).to_contain_text(f"images · model {explainer.model_path.name}")
    page.go_back()
    expect(page.locator("dialog")).to_be_hidden()


def test_run_page_retains_filters_and_lists_every_activated_class(open_page, run_directory, tmp_path):
    record = next(row for row in sdk.read_rows(run_directory / "day.jsonl") if row.get("evidence"))
    with (tmp_path / "day.jsonl").open("w") as file:
        cases = [("decided", "a"), ("decided", "b"), ("none", "a"), ("unknown", "b"), ("several", "ab")]
        for index, (status, labels) in enumerate(cases):
            evidence = [record["evidence"][0] | {"label": label, "contribution": 2.0} for label in labels]
            changes = {"path": str(index), "status": status, "label": labels[0], "activated": list(labels), "bias": 0}
            file.write(json.dumps(record | changes | {"evidence": evidence}) + "\n")
    sdk.write_report(tmp_path / "day.jsonl", tmp_path / "day.html")
    page = open_page(tmp_path / "day.html")
    page.select_option("#status", "not-decided")
    assert sorted(read_column(page, 2)) == ["2", "3", "4"]
    page.select_option("#class", label="b (2)")
    page.reload()
    assert sorted(read_column(page, 2)) == ["3", "4"]
    assert page.locator("option:checked").all_text_contents() == ["b (2)", "not decided, for any reason (2)"]
    row = page.locator("#rows tr", has_text="several")
    assert row.locator("td:nth-child(3) div").all_text_contents() == ["a", "b"]
    expect(row.locator("td:nth-child(4) div").last).to_have_text("88.1%")
    page.go_back()
    expect(page.locator("#count")).to_have_text("1 to 3 of 3")
    page.goto("about:blank")
    page.go_back()
    expect(page.locator("#count")).to_have_text("1 to 3 of 3")
    expect(page.locator("#status")).to_have_value("not-decided")


# Returns the lowest WCAG contrast ratio of any visible text.
MIN_CONTRAST_SCRIPT = """() => {
  const computeLuminance = (color) => color.match(/[\\d.]+/g).slice(0, 3)
    .map((level) => level / 255 <= 0.04045 ? level / 255 / 12.92 : ((level / 255 + 0.055) / 1.055) ** 2.4)
    .reduce((sum, value, index) => sum + value * [0.2126, 0.7152, 0.0722][index], 0);
  const findBackground = (element) => {
    const color = getComputedStyle(element).backgroundColor;
    return color === "rgba(0, 0, 0, 0)" ? findBackground(element.parentElement) : color;
  };
  const hasText = (element) => [...element.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
  const elements = [...document.body.querySelectorAll("*")].filter((each) => each.offsetWidth && hasText(each));
  return Math.min(...elements.map((element) => {
    const levels = [getComputedStyle(element).color, findBackground(element)].map(computeLuminance);
    return (Math.max(...levels) + 0.05) / (Math.min(...levels) + 0.05);
  }));
}"""


@pytest.mark.parametrize("kind", ["side", "eeac", "model", "run", "row"])
def test_pages_fit_every_width_with_sufficient_contrast(
    open_page, kind, explainer, sample_image, side_file, run_directory, tmp_path
):
    path = tmp_path / "page.html"
    if kind in ("run", "row"):
        path = run_directory / "day.html"
    elif kind == "model":
        sdk.write_report(side_file, path)
    else:
        masks = np.indices(sample_image.shape[:2])[1] // 60 if kind == "eeac" else None
        explainer.explain(sample_image, kind, masks=masks).save(path)
    page = open_page(path)
    if kind == "row":
        page.locator("#rows a").last.click()
    assert page.evaluate(MIN_CONTRAST_SCRIPT) >= 4.5
    expect(page.locator(".source")).to_contain_text(explainer.card.fingerprint)
    assert page.locator("dt").count() >= 5
    container = page.locator("dialog" if kind == "row" else "html")
    for width in (400, 800, 900, 1100, 1200):
        page.set_viewport_size({"width": width, "height": 400})
        container.evaluate("element => element.scrollTo(0, 500)")
        assert container.evaluate("element => element.scrollWidth <= element.clientWidth"), width
        if kind in ("side", "eeac"):
            image, table = (page.locator(selector).bounding_box() for selector in ("aside", "table"))
            assert image["x"] + image["width"] <= table["x"] or image["y"] + image["height"] <= table["y"], width


def test_run_page_paginates_100_000_records_with_one_color_scale(open_page, run_directory, tmp_path):
    record = next(record for record in sdk.read_rows(run_directory / "day.jsonl") if record.get("evidence"))
    with (tmp_path / "big.jsonl").open("w") as file:
        for index in range(100_000):
            label = f"{HTML_INJECTION}</script>{index % 50}"
            evidence = [record["evidence"][0] | {"label": label, "contribution": index % 7 - 2.0}]
            changes = {"path": f"{index}.jpg", "label": label, "activated": [label], "evidence": evidence}
            file.write(json.dumps(record | changes) + "\n")
    sdk.write_report(tmp_path / "big.jsonl", tmp_path / "big.html")
    assert (tmp_path / "big.html").stat().st_size < 10e6
    page = open_page(tmp_path / "big.html")
    chip_colors = set()
    expect(page.locator("#count")).to_have_text("1 to 50 of 100,000")
    for action in (page.locator("#next").click, lambda: page.select_option("#class", index=8)):
        action()
        script = "chips => chips.map(chip => [chip.textContent, chip.style.background])"
        chip_colors.update(map(tuple, page.locator("#rows .chip").evaluate_all(script)))
    expect(page.locator("#count")).to_have_text("1 to 50 of 2,000")
    assert len(chip_colors) == len({color for _, color in chip_colors}) == 7
    assert read_column(page, 3)[0].startswith(HTML_INJECTION)
    assert page.locator("*").count() < 1000


def test_run_page_shows_video_frames(open_page, explainer, tmp_path):
    sdk.explain_video(
        explainer,
        videos.write_video(tmp_path / "drive.mp4", videos.generate_frames(5)),
        tmp_path / "drive.html",
        every=2,
    )
    page = open_page(tmp_path / "drive.html")
    assert sorted(read_column(page, 2)) == [f"drive.mp4 at {time} s" for time in ("0.00", "0.08", "0.16")]
    assert page.locator("#rows image").count() == 3


def test_model_page_shows_patches_of_every_class(open_page, explainer, side_file, tmp_path):
    sdk.write_report(side_file, tmp_path / "model.html")
    page = open_page(tmp_path / "model.html")
    assert page.locator("section h2").all_text_contents() == list(explainer.card.labels)
    widths = page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")
    assert widths == [112] * sum(len(explainer.gallery[index]) for row in explainer.card.side.sheet for index, _ in row)


@pytest.mark.parametrize(
    ("item_fields", "expected_chips"),
    [
        ({}, []),
        ({"concepts": [{"index": 3, "value": -0.25, "box": [0, 0, 9, 9]}]}, ["-25.00 concept 3"]),
        ({"cells": [[0.5, -2]]}, ["-2.00 row 0, column 1", "+0.50 row 0, column 0"]),
    ],
)
def test_run_page_shows_records_of_unknown_method(open_page, run_directory, tmp_path, item_fields, expected_chips):
    record = next(record for record in sdk.read_rows(run_directory / "day.jsonl") if "error" not in record)
    del record["evidence"], record["status"]
    (tmp_path / "day.jsonl").write_text(json.dumps(record | {"method": "occlusion"} | item_fields))
    sdk.write_report(tmp_path / "day.jsonl", tmp_path / "day.html", run_directory / "images")
    page = open_page(tmp_path / "day.html")
    expect(page.locator("#summary")).to_contain_text("1 explained")
    expect(page.locator(".source")).to_contain_text("OCCLUSION")
    expect(page.locator("#classes")).to_be_hidden()
    assert read_column(page, 3) == [record["label"]]
    assert page.locator("#rows .chip").all_text_contents() == expected_chips
    assert page.locator("#rows image").count() == 1


def test_page_policy_blocks_injected_script(browser, run_directory, tmp_path):
    document = (run_directory / "day.html").read_text()
    (tmp_path / "day.html").write_text(document.replace("</body>", "<script>document.title = 'ran'</script></body>"))
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.goto((tmp_path / "day.html").as_uri())
        assert page.locator("script").count() == 3
        assert page.title() == "Explanations in day.jsonl"
