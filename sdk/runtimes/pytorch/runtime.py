"""The runtime for a live PyTorch module."""

import importlib.util
import threading
import weakref
from collections.abc import Sequence

import numpy as np
import torch

from sdk.core import gpu
from sdk.errors import DeviceError
from sdk.models.classifier import Classifier
from sdk.runtimes.base import (
    CPU_BATCH_SIZE,
    DEFAULT_CONCURRENCY,
    GPU_BATCH_SIZE,
    Feeds,
    PixelFeed,
    Runtime,
    materialize_on_host,
)
from sdk.runtimes.pytorch.modules import (
    get_device_and_dtype,
    hash_state_dict,
    is_quantized,
    normalize_pixels,
    require_module,
    unwrap_module,
    use_eval_mode,
)
from sdk.runtimes.pytorch.probing import ProbedModule, probe_module

# These bounds keep the logit of a saturated float32 probability finite.
_MIN_PROBABILITY = 1e-30
_MIN_COMPLEMENT_PROBABILITY = 1e-7

# Switching to eval mode is not thread-safe, so all runtimes of one module share a lock.
_module_locks: weakref.WeakKeyDictionary[torch.nn.Module, threading.Lock] = weakref.WeakKeyDictionary()


class TorchRuntime(Runtime):
    """Runs a module on the device and in the dtype of its weights. The module is never moved or modified.

    Args:
        classifier: The module and its metadata.
        device: "auto", or the device that the module is on.

    Attributes:
        card: The card that an export of the classifier would have.

    Raises:
        ModelError: The model is not a module, or does not accept images of the stated size.
        DeviceError: The module is not on `device`.
    """

    output_names = ("logits",)
    worker_count = DEFAULT_CONCURRENCY

    def __init__(self, classifier: Classifier, device: str) -> None:
        module = require_module(classifier.model)
        self._device, self._dtype = get_device_and_dtype(module)
        if device not in ("auto", self._device.type, str(self._device)):
            raise DeviceError(f"The module is on {self._device}, not {device}. Move it with module.to({device!r}).")
        self._lock = _module_locks.setdefault(unwrap_module(module), threading.Lock())
        with self._lock:
            probed = probe_module(classifier)
        self._probed: ProbedModule | None = probed
        preprocessing, self._normalization = probed.classifier.get_preprocessing()
        # Dynamic quantization takes its ranges from the whole batch, on which an image's result must not depend.
        self._runs_single_images = is_quantized(module, dynamically=True)

        self.name = f"pytorch-{self._device.type}"
        # Without CuPy the module still runs on its GPU, but its inputs are resized on the host.
        has_device_kernels = self._device.type == "cuda" and importlib.util.find_spec("cupy")
        self.device_index = self._device.index if has_device_kernels else None
        self.max_batch_size = CPU_BATCH_SIZE if self._device.type == "cpu" else GPU_BATCH_SIZE
        self.input_shapes = {"image": (0, *preprocessing.size, 3)}

        weights_hash = hash_state_dict(module)
        self.card, self._returns_probabilities = probed.classifier.build_card(probed.probe_outputs, weights_hash)

    def last_layer(self) -> dict[str, np.ndarray]:
        """Return the last linear layer that has one output for each logit, under a companion's keys.

        Returns:
            float32 "last_layer.weight" [logits, features] and "last_layer.bias" [logits]. The result is empty if
            there is no such layer.
        """
        logit_count = self.card.logit_count
        layers = [
            layer
            for layer in self._require_open(self._probed).module.modules()
            if isinstance(layer, torch.nn.Linear) and layer.out_features == logit_count
        ]
        if not layers:
            return {}
        bias = torch.zeros(logit_count) if layers[-1].bias is None else layers[-1].bias
        tensors = {"last_layer.weight": layers[-1].weight, "last_layer.bias": bias}
        return {name: tensor.detach().float().cpu().numpy() for name, tensor in tensors.items()}

    def reserve(self, callers: int) -> None:
        self._require_open(self._probed)  # calls are serialized, so there is nothing to allocate

    def run(self, feeds: Feeds, outputs: Sequence[str]) -> list[np.ndarray]:
        probed = self._require_open(self._probed)
        feed = feeds["image"]
        if isinstance(feed, PixelFeed) and self.device_index is not None and feed.device_index == self.device_index:
            with gpu.use_device(self.device_index):
                pixels = gpu.import_cupy().empty(feed.shape, np.uint8)
                feed.fill(pixels)
                values = self._call_module(probed, torch.from_dlpack(pixels))  # PyTorch's stream waits for CuPy's
        else:
            values = self._call_module(probed, torch.from_numpy(materialize_on_host(feed)))
        return [self._convert_to_logits(values) if self._returns_probabilities else values]

    def close(self) -> None:
        self._probed = None

    def _call_module(self, probed: ProbedModule, pixels: torch.Tensor) -> np.ndarray:
        # A compiled module is probed without its wrapper, but runs with it.
        module = probed.classifier.model if hasattr(probed.classifier.model, "_orig_mod") else probed.module
        with self._lock, use_eval_mode(module), torch.no_grad():
            try:
                images = normalize_pixels(pixels.to(self._device), self._normalization, probed.channel_count)
                batches = images.to(self._dtype).contiguous().split(1 if self._runs_single_images else len(images))
                scores = [
                    probed.extract_scores(module(batch, **probed.forward_options)).reshape(len(batch), -1)
                    for batch in batches
                ]
                return torch.cat(scores).float().cpu().numpy()
            except torch.cuda.OutOfMemoryError as error:
                raise gpu.create_out_of_memory_error(self._device.index) from error

    def _convert_to_logits(self, probabilities: np.ndarray) -> np.ndarray:
        clipped = probabilities.clip(_MIN_PROBABILITY)
        if self.card.output == "softmax":
            return np.log(clipped)
        return np.log(clipped / (1 - probabilities).clip(_MIN_COMPLEMENT_PROBABILITY))
