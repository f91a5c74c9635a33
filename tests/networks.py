"""Small real networks with seeded weights."""

import functools

import numpy as np
import torch
from torch import nn

SIZE = (64, 80)
"""The input height and width. They differ, so that tests detect swapped axes."""


class ResidualBlock(nn.Module):
    def __init__(self, channel_count):
        super().__init__()
        self.branch = nn.Sequential(
            nn.Conv2d(channel_count, 16, 1), nn.ReLU(), nn.Conv2d(16, channel_count, 3, padding=1)
        )

    def forward(self, x):
        return (x + self.branch(x)).relu()


def build_small_backbone():
    """Return a convolutional network with a stride of 8 and 256 output channels."""
    torch.manual_seed(0)
    stem = [nn.Conv2d(3, 32, 5, 2, 2), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*stem, ResidualBlock(32), nn.Conv2d(32, 256, 3, 2, 1), nn.ReLU()).eval()


def build_small_classifier(classes=5):
    """Return `build_small_backbone` followed by average pooling and a linear layer."""
    network = nn.Sequential(build_small_backbone(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, classes))
    network[-1].weight.data *= 25  # so that scores change when a part of the image is hidden
    return network.eval()


def compute_torch_logits(network, pixels, mean=0.5, std=0.25):
    """Return reference logits for uint8 [batch, height, width, 3] pixels, using no Sidelight code."""
    with torch.no_grad():
        return network(((torch.tensor(np.array(pixels)) / 255 - mean) / std).permute(0, 3, 1, 2))


def write_small_sam_checkpoint(path):
    """Write a checkpoint of a small `segment-anything` model, and return its path and the model."""
    from segment_anything import modeling

    torch.manual_seed(0)
    norm = functools.partial(nn.LayerNorm, eps=1e-6)
    encoder = modeling.ImageEncoderViT(
        256,
        embed_dim=32,
        depth=2,
        num_heads=2,
        norm_layer=norm,
        use_rel_pos=True,
        window_size=14,
        global_attn_indexes=[1],
    )
    transformer = modeling.TwoWayTransformer(depth=2, embedding_dim=256, num_heads=8, mlp_dim=2048)
    decoder = modeling.MaskDecoder(transformer_dim=256, transformer=transformer)
    sam = modeling.Sam(encoder, modeling.PromptEncoder(256, (16, 16), (256, 256), 16), decoder).eval()
    for name, parameter in sam.named_parameters():
        if "pos" in name:  # positional embeddings start at zero, which would hide swapped weights
            parameter.data.normal_(std=0.3)
    torch.save(sam.state_dict(), path)
    return path, sam
