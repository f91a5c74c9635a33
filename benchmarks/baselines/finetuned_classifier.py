"""An ordinary classifier, fine-tuned with a dense head as a user would."""

from pathlib import Path

import timm
import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms
from torchvision.datasets import ImageFolder

import sdk
from benchmarks.harness.caching import create_atomically
from benchmarks.harness.datasets import Dataset
from benchmarks.harness.models import TORCH_DEVICE

_BATCH_SIZE = 32
_LEARNING_RATE = 1e-3
_MIN_CROP_AREA_FRACTION = 0.5
_RESIZE_FACTOR = 8 / 7


def train_classifier(name: str, dataset: Dataset, edge_length: int, step_count: int, path: Path) -> sdk.Classifier:
    """Fine-tune the timm model `name` on the training images, unless `path` has its weights already."""
    images = ImageFolder(dataset.train_directory)
    torch.manual_seed(0)
    network = timm.create_model(name, pretrained=True, num_classes=len(images.classes)).to(TORCH_DEVICE)
    statistics = {key: network.pretrained_cfg[key] for key in ("mean", "std")}
    if not path.exists():
        crop = transforms.RandomResizedCrop(edge_length, (_MIN_CROP_AREA_FRACTION, 1))
        images.transform = transforms.Compose([crop, transforms.ToTensor(), transforms.Normalize(**statistics)])
        _train_network(network, images, step_count)
        with create_atomically(path) as temporary_path:
            torch.save(network.state_dict(), temporary_path)
    network.load_state_dict(torch.load(path, TORCH_DEVICE, weights_only=True))
    resize = round(_RESIZE_FACTOR * edge_length)
    return sdk.Classifier(
        network.eval(), images.classes, edge_length, resize, "bilinear", output="softmax", **statistics
    )


def _train_network(network: nn.Module, images: ImageFolder, step_count: int) -> None:
    optimizer = torch.optim.AdamW(network.parameters(), _LEARNING_RATE)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, step_count)
    sampler = RandomSampler(images, num_samples=step_count * _BATCH_SIZE)
    for inputs, classes in DataLoader(images, _BATCH_SIZE, sampler=sampler):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(inputs.to(TORCH_DEVICE)), classes.to(TORCH_DEVICE)).backward()
        optimizer.step()
        scheduler.step()
