"""A plain FastAPI route around pytorch-grad-cam, on a SIDE model's backbone.

    python -m benchmarks.baselines.grad_cam_server MODEL_DIRECTORY

It prints its URL, as `sidelight serve` does.
"""

import io
import socket
import sys
from pathlib import Path

import numpy as np
import torch
import uvicorn
from fastapi import FastAPI, Request
from PIL import Image
from pytorch_grad_cam import GradCAM

import sdk
from benchmarks.baselines.bare_model import create_dense_classifier
from benchmarks.harness.models import ModelFiles


def create_application(files: ModelFiles) -> FastAPI:
    height, width = sdk.Explainer(files.onnx_path, "cpu").card.preprocessing.size
    network = create_dense_classifier(files)
    grad_cam = GradCAM(network, [network[0]])
    application = FastAPI()

    # GradCAM keeps per-call state in its hooks, so requests run one at a time, each on all cores. The response has
    # only the heat map's peak, so that the baseline does not pay for encoding the whole map.
    @application.post("/explain")
    async def explain_image(request: Request) -> dict[str, int]:
        image = Image.open(io.BytesIO(await request.body())).convert("RGB")
        pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
        heatmap = grad_cam((torch.tensor(pixels).permute(2, 0, 1)[None] / 64 - 2).contiguous(), None)[0]
        return {"class": int(grad_cam.outputs.argmax()), "peak": int(heatmap.argmax())}

    return application


def main() -> None:
    application = create_application(ModelFiles(Path(sys.argv[1])))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(f"Serving at http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        uvicorn.Server(uvicorn.Config(application, log_level="error")).run([listener])


if __name__ == "__main__":
    main()
