"""Segment Anything as the encoder and decoder graphs that EEAC's segmenter runs."""

from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from export.exporters.sam_checkpoints import DEFAULT_SAM, SAM2_EDGE_LENGTH, load_sam
from export.graph.builder import GraphBuilder
from export.graph.card_output import add_card
from export.graph.image_input import IMAGE_NAME, add_image_input
from export.graph.reference_outputs import add_reference_outputs
from export.graph.serialization import serialize_graph
from export.graph.tracing import trace_module
from export.quantization.fp16 import convert_to_fp16
from export.quantization.synthetic_images import generate_synthetic_images
from sdk.core.files import PathLike, write_files
from sdk.core.hashing import compute_digest
from sdk.methods.eeac.segmentation.segmenter import SegmenterCard, get_default_segmenter_directory
from sdk.models.card import Hardware, Precision
from sdk.models.classifier import Normalisation
from sdk.runtimes.onnxruntime.session import create_cpu_session
from sdk.runtimes.pytorch.modules import hash_state_dict
from sdk.runtimes.selection import detect_hardware

_TRACE_POINT_COUNT = 5
_CALIBRATION_IMAGE_COUNT = 2
_REFERENCE_INPUT_COUNT = 2  # the minimum, because the encoder takes seconds for each image
_CALIBRATION_POINTS = ((0.5, 0.5), (0.1, 0.9))


class _Encoder(nn.Module):
    """Maps a normalized image [1, 3, edge_length, edge_length] to its concatenated embeddings [1, length]."""

    def __init__(self, sam: PreTrainedModel) -> None:
        super().__init__()
        self.sam = sam

    def compute_embeddings(self, image: Tensor) -> list[Tensor]:
        """Return one embedding for SAM, and one for each feature level for SAM 2."""
        embeddings = self.sam.get_image_embeddings(image)
        return [embeddings] if isinstance(embeddings, Tensor) else embeddings

    def forward(self, image: Tensor) -> Tensor:
        return torch.cat([embedding.flatten(1) for embedding in self.compute_embeddings(image)], dim=1)


class _Decoder(nn.Module):
    """Maps the embedding and points [n, 2] (x and y in [0, 1]) to mask logits [n, 3, height, width] and IoUs [n, 3]."""

    def __init__(self, sam: PreTrainedModel, embedding_shapes: list[torch.Size], edge_length: int) -> None:
        super().__init__()
        self.sam = sam
        self.embedding_shapes = embedding_shapes
        self.edge_length = edge_length

    def forward(self, embedding: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        chunks = embedding.split([shape.numel() for shape in self.embedding_shapes], dim=1)
        levels = [chunk.view(shape) for chunk, shape in zip(chunks, self.embedding_shapes, strict=True)]
        pixel_coordinates = (points * self.edge_length - 0.5)[None, :, None]
        outputs = self.sam(image_embeddings=levels if len(levels) > 1 else levels[0], input_points=pixel_coordinates)
        return outputs.pred_masks[0], outputs.iou_scores[0]


def export_sam(
    source: PathLike = DEFAULT_SAM, folder: PathLike | None = None, hardware: Hardware | None = None
) -> Path:
    """Write the segmenter that EEAC uses.

    Args:
        source: A Hugging Face name or directory of SAM or SAM 2, or a checkpoint of the `segment-anything` package.
        folder: The output directory. The default is the user's cache, where EEAC looks for the segmenter.
        hardware: "cpu" or "gpu": where the segmenter will run. The default is this machine's hardware.

    Returns:
        The output directory.

    Raises:
        ModelError: `source` cannot be loaded, or is not Segment Anything.
    """
    output_directory = Path(folder) if folder else get_default_segmenter_directory()
    sam, edge_length = load_sam(str(source))
    encoder, decoder = _trace_sam(sam, edge_length)

    # Measuring the ranges of a ViT at 1024 pixels would take tens of gigabytes.
    use_fp16 = (hardware or detect_hardware()) == "gpu" and edge_length <= SAM2_EDGE_LENGTH
    precision: Precision = "fp16" if use_fp16 else "fp32"
    if use_fp16:
        encoder, decoder = _convert_sam_to_fp16(encoder.to_proto(), decoder.to_proto(), edge_length)

    fingerprint = compute_digest(hash_state_dict(sam), edge_length, precision)
    card = SegmenterCard(Path(source).name, fingerprint, precision)
    files: dict[Path, bytes] = {}
    for name, builder, input_name in (("encoder", encoder, IMAGE_NAME), ("decoder", decoder, "points")):
        add_card(builder, card)
        graph = serialize_graph(builder, f"{name}-{fingerprint}.weights")
        graph = add_reference_outputs(graph, precision, input_name, _REFERENCE_INPUT_COUNT, _REFERENCE_INPUT_COUNT)
        files |= graph.get_files(output_directory / f"{name}.onnx")
    write_files(files, dependent_paths=[output_directory / "decoder.onnx"])
    for stale_path in set(output_directory.glob("encoder-*.weights")) - files.keys():
        stale_path.unlink()
    return output_directory


def _trace_sam(sam: PreTrainedModel, edge_length: int) -> tuple[GraphBuilder, GraphBuilder]:
    """Return the fp32 encoder and decoder."""
    encoder_module = _Encoder(sam)
    image = torch.zeros(1, 3, edge_length, edge_length)
    with torch.no_grad():
        levels = encoder_module.compute_embeddings(image)
    encoder = GraphBuilder(trace_module(encoder_module, [image], has_dynamic_batch=[False], output_names=["embedding"]))
    add_image_input(encoder, (edge_length, edge_length), Normalisation(), batch_size=1)

    embedding = torch.cat([level.flatten(1) for level in levels], dim=1)
    decoder = trace_module(
        _Decoder(sam, [level.shape for level in levels], edge_length),
        [embedding, torch.full((_TRACE_POINT_COUNT, 2), 0.5)],
        has_dynamic_batch=[False, True],
        input_names=["embedding", "points"],
        output_names=["masks", "iou"],
    )
    return encoder, GraphBuilder(decoder)


def _convert_sam_to_fp16(
    encoder: onnx.ModelProto, decoder: onnx.ModelProto, edge_length: int
) -> tuple[GraphBuilder, GraphBuilder]:
    images = generate_synthetic_images((edge_length, edge_length), _CALIBRATION_IMAGE_COUNT)
    encoder_feeds = [{IMAGE_NAME: image[None]} for image in images]
    session = create_cpu_session(encoder.SerializeToString())
    points = np.array(_CALIBRATION_POINTS, np.float32)
    decoder_feeds = [{"embedding": session.run(None, feed)[0], "points": points} for feed in encoder_feeds]
    del session  # Conversion creates a larger session.
    return GraphBuilder(convert_to_fp16(encoder, encoder_feeds)), GraphBuilder(convert_to_fp16(decoder, decoder_feeds))
