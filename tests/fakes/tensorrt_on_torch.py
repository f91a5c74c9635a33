"""The fake TensorRT on a real GPU: its engines run a PyTorch module, on the stream that they are given.

Everything around the engine is then real: CuPy, the kernels, pinned buffers, streams and CUDA graphs.
"""

import copy
import functools
import sys

import torch

from sdk.core import gpu
from sdk.runtimes.tensorrt.library import get_logger, import_tensorrt
from tests.fakes import machine, tensorrt


def install(monkeypatch, side_model, dtype=torch.float32):
    """Install the fake TensorRT, with engines that run a copy of `side_model` on the GPU in `dtype`."""
    model = copy.deepcopy(side_model).cuda()
    backbone = model.backbone.to(dtype, memory_format=torch.channels_last)
    normalization = model.backbone.spec.normalisation
    mean, std = torch.tensor(
        [normalization.mean, normalization.std], dtype=dtype
    ).cuda()  # a capture cannot hold an upload

    def run_network(pixels):
        return model.head(backbone(((pixels.to(dtype) / 255 - mean) / std).permute(0, 3, 1, 2)).float())

    for cached_function in (import_tensorrt, get_logger):
        cached_function.cache_clear()
    monkeypatch.setitem(sys.modules, "tensorrt", tensorrt)
    machine.set_gpu_runtime(monkeypatch, "tensorrt")
    tensorrt.cupy.reset_state()
    monkeypatch.setattr(
        tensorrt._Engine, "create_execution_context", lambda engine, strategy: _Context(engine, run_network)
    )


class _Context(tensorrt._Context):
    def __init__(self, engine, network):
        super().__init__(engine)
        self._network = network
        self._get_tensors = functools.cache(self._wrap_buffers)

    def set_optimization_profile_async(self, profile_index, stream):
        self._profile_index = profile_index

    def _wrap_buffers(self, batch_size):
        """Return the bound buffers as PyTorch tensors. `batch_size` is the cache key."""
        cuda = gpu.import_cupy().cuda
        tensors = {}
        for name, tensor in self._engine.tensors.items():
            memory = cuda.MemoryPointer(cuda.UnownedMemory(self._addresses[name], 1 << 30, self, 0), 0)
            array = gpu.import_cupy().ndarray(self.get_tensor_shape(name), tensorrt.nptype(tensor.type), memory)
            tensors[name] = torch.from_dlpack(array)
        (card,) = self._engine.session.run(["card"], {"image": tensors["image"][:1].cpu().numpy()})
        tensors["card"].copy_(torch.from_numpy(card))
        return tensors

    @torch.no_grad()
    def execute_async_v3(self, stream):
        with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            tensors = self._get_tensors(self._batch_size)
            for name, values in self._network(tensors["image"]).items():
                tensors[name].copy_(values)
        return True
