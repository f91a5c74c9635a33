import numpy as np
import pytest
import torch
from PIL import Image

import export
import sdk


@pytest.mark.parametrize(("requested", "expected"), [(None, 12), (14, 14)])
def test_fit_stores_bit_depth_in_checkpoint_and_card(tmp_path, requested, expected):
    rng = np.random.default_rng(0)
    for label, limit in (("dark", 1000), ("light", 4096)):
        (tmp_path / "data" / label).mkdir(parents=True)
        for index in range(6):
            samples = rng.integers(limit, size=(32, 32), dtype=np.uint16)
            Image.fromarray(samples).save(tmp_path / "data" / label / f"{index}.png")
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 4, 4), torch.nn.ReLU())
    recipe = export.Recipe(steps=5)
    model = export.fit(backbone, tmp_path / "data", recipe, size=(32, 32), int8=False, bit_depth=requested)
    model.save(tmp_path / "side.safetensors")
    export.to_onnx(tmp_path / "side.safetensors", tmp_path / "side.onnx", precision="fp32")
    explainer = sdk.Explainer(tmp_path / "side.onnx")
    assert explainer.card.preprocessing.bit_depth == expected
    path = tmp_path / "data" / "dark" / "0.png"
    pixels = np.rint(np.asarray(Image.open(path)) * (255 / (2**expected - 1))).astype(np.uint8)
    np.testing.assert_array_equal(explainer.explain(path).logits, explainer.explain(pixels).logits)
