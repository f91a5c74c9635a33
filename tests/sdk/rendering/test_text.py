import shutil

import pytest
from PIL import Image

from sdk.rendering import fonts, text

LABELS = [
    "猫",
    "犬",
    "ねこ",
    "いぬ",
    "고양이",
    "강아지",
    "חתול",
    "قطة",
    "🐈",
    "🐕",
    "👩\u200d🔬❤\ufe0f",
    "\x00\udc9b",
    "",
]


@pytest.fixture(autouse=True)
def clear_caches():
    for function in (fonts._select_font, fonts._warn_of_missing_font, text._rasterize_text):
        function.cache_clear()


def draw_label(label):
    canvas = Image.new("RGB", (400, 40), text.WHITE)
    text.draw_text(canvas, (0, 0), label, 20, max_width=400)
    return canvas.tobytes()


def test_draw_text_distinguishes_labels_with_installed_fonts():
    assert len(set(map(draw_label, LABELS))) == len(LABELS)


def test_draw_text_shows_code_points_without_a_system_font(monkeypatch, caplog):
    monkeypatch.setattr(fonts, "_find_system_font", lambda *_: ("missing.ttf", 0))
    assert len(set(map(draw_label, LABELS))) == len(LABELS)
    assert draw_label("a猫") == draw_label("a<U+732B>")
    assert draw_label("கா") == draw_label("<U+0B95><U+0BBE>")  # the second is a combining mark
    assert draw_label("a\ufe0f") == draw_label("a")
    assert caplog.text.count("fonts-noto-cjk") == 1


@pytest.mark.skipif(not shutil.which("fc-match"), reason="needs fontconfig")
def test_split_by_font_uses_a_system_font_for_missing_characters():
    if "DejaVu" not in fonts._find_system_font("♞", False)[0]:
        pytest.skip("needs DejaVu")
    runs = fonts.split_by_font("é ♞♜ b", 20, False)
    assert [(run, font.getname()[0]) for run, font in runs] == [
        ("é ", "FiraGO"),
        ("♞♜", "DejaVu Sans"),
        (" b", "FiraGO"),
    ]
