"""Validation and conversion of NumPy, CuPy and DLPack arrays."""

import numpy as np
from PIL import Image

from sdk.core import gpu
from sdk.errors import ImageError, summarize_error
from sdk.imaging.bit_depth import DeepImage
from sdk.imaging.frame import NV12_FORMATS, Array, ColorFormat, Frame, check_image_size

CHANNEL_COUNTS = (1, 3, 4)
_DLPACK_CUDA_DEVICE_TYPES = (2, 13)  # kDLCUDA, kDLCUDAManaged


def convert_to_array(image: object) -> Array:
    """Return a NumPy array, or a CuPy array for CUDA memory, that shares the memory of `image`.

    Raises:
        ImageError: `image` does not support DLPack, or its export fails.
    """
    if isinstance(image, np.ndarray):
        return image
    if not (hasattr(image, "__dlpack__") and hasattr(image, "__dlpack_device__")):
        raise ImageError(f"Expected a path, bytes, a PIL image or an array, not {type(image).__name__}.")
    try:
        device_type, device_index = image.__dlpack_device__()
        if device_type not in _DLPACK_CUDA_DEVICE_TYPES:
            return np.from_dlpack(image)
        cupy = gpu.import_cupy()
        with gpu.use_device(device_index):  # the producer makes this thread's current stream wait for its own stream
            return image if isinstance(image, cupy.ndarray) else cupy.from_dlpack(image)
    except (BufferError, RuntimeError) as error:
        raise ImageError(f"The array cannot be read ({summarize_error(error)}). Pass uint8 pixels.") from error


def copy_array(array: Array) -> Array:
    """Copy an array on its own device. The copy is complete on return, so any thread and stream may read it."""
    if isinstance(array, np.ndarray):
        return array.copy()
    with gpu.use_device(array.device.id):
        copy = array.copy()
        gpu.import_cupy().cuda.get_current_stream().synchronize()
    return copy


def create_frame(array: Array, color: ColorFormat, bit_depth: int | None = None) -> Frame:
    """Wrap an array in a frame. uint8 pixels are not copied unless they have an alpha channel.

    Args:
        array: [height, width] or [height, width, 1, 3 or 4], uint8 or, on the host, uint16. For NV12, uint8
            [height × 3/2, width].
        color: The array's color format.
        bit_depth: The number of significant bits of uint16 samples.

    Raises:
        ImageError: The array has another layout or dtype, an invalid size, or an ambiguous bit depth.
    """
    if color in NV12_FORMATS:
        return _create_nv12_frame(array, color)
    check_array(array)
    height, width = array.shape[:2]
    applied_bit_depth = None
    if array.dtype != np.uint8:
        try:
            array, applied_bit_depth = DeepImage(np.atleast_3d(array)).convert_to_uint8(bit_depth)
        except ImageError as error:
            raise ImageError(f"The array: {error}") from None
    if array.ndim == 2:
        array = array[..., None]
    if array.shape[2] == 1:
        array_module = np if isinstance(array, np.ndarray) else gpu.import_cupy()
        array = array_module.broadcast_to(array, (height, width, 3))
    elif array.shape[2] == 4:
        if not isinstance(array, np.ndarray) or not array[..., 3].any():
            raise ImageError("The fourth channel may be alpha or padding. To ignore it, pass array[..., :3].")
        array = np.asarray(composite_over_white(Image.fromarray(array)))
    return Frame(array[..., ::-1] if color == "bgr" else array, (width, height), bit_depth=applied_bit_depth)


def check_array(array: Array) -> None:
    """Raise ImageError unless `array` has the layout, the dtype and the size of a gray, RGB or RGBA image."""
    _check_layout(array)
    _check_dtype(array)
    check_image_size(array.shape[1], array.shape[0])


def _create_nv12_frame(array: Array, color: ColorFormat) -> Frame:
    shape = array.shape
    if array.dtype != np.uint8 or array.ndim != 2 or shape[0] % 3 or shape[1] % 2:
        raise ImageError(f"An NV12 frame is uint8 [height × 3/2, even width], not {array.dtype} {shape}.")
    size = shape[1], shape[0] * 2 // 3
    check_image_size(*size)
    return Frame(array, size, color=color)


def _check_layout(array: Array) -> None:
    shape = array.shape
    if array.ndim == 2 or (array.ndim == 3 and shape[2] in CHANNEL_COUNTS):
        return
    if array.ndim == 3 and shape[0] in CHANNEL_COUNTS:
        raise ImageError(f"An array of shape {shape} has its channels first. Put them last: np.moveaxis(array, 0, -1).")
    if array.ndim == 4:
        raise ImageError(f"An array of shape {shape} is a batch. Pass one image, or use explain_many.")
    raise ImageError(f"An image array is [height, width] or [height, width, 1, 3 or 4], not {shape}.")


def _check_dtype(array: Array) -> None:
    if array.dtype == np.uint8:
        return
    if isinstance(array, np.ndarray):
        if array.dtype.kind == "u" and array.dtype.itemsize == 2:  # of either byte order
            return
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise ImageError("The array holds NaN or infinity. Repair it, and pass uint8 pixels from 0 to 255.")
    raise ImageError(
        f"The range of a {array.dtype} array is ambiguous. Pass uint8 pixels from 0 to 255, not normalized: "
        "for floats from 0 to 1, (array * 255).round().astype('uint8')."
    )


def composite_over_white(image: Image.Image) -> Image.Image:
    """Return an image with transparency as RGB on a white background, as a viewer shows it."""
    background = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")
