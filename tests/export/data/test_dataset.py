import numpy as np
import pytest
import torch
from PIL import Image

from export import toy_vehicles
from export.data.dataset import load_dataset
from sdk.errors import DatasetError
from sdk.imaging.geometry import Preprocessing


def write_class_directories(root, *directories, image_count=3):
    for directory in directories:
        (root / directory).mkdir(parents=True)
        for index in range(image_count):
            rng = np.random.default_rng([index, *directory.encode()])
            Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(root / directory / f"{index}.JPG")


def test_load_dataset_ignores_hidden_directories_other_files_and_symlink_loops(tmp_path):
    write_class_directories(tmp_path, "cat", "dog/puppies", ".ipynb_checkpoints", "cat/.ipynb_checkpoints", "__MACOSX")
    for file_name in (".DS_Store", "cat/._0.JPG", "cat/notes.txt", "cover.jpg"):
        (tmp_path / file_name).write_text("not an image")
    (tmp_path / "cat/loop").symlink_to(tmp_path)
    (tmp_path / "cat/self").symlink_to(tmp_path / "cat/self")
    images = load_dataset(tmp_path, 0)
    assert (images.labels, images.classes.tolist(), images.error_messages) == (("cat", "dog"), [0, 0, 0, 1, 1, 1], ())
    assert images.classes[images.validation_indices].tolist() == [0, 1]


def test_load_dataset_uses_val_directory_as_validation_split(tmp_path):
    write_class_directories(tmp_path, "train/cat", "train/dog", "val/dog", "test/cat")
    images = load_dataset(tmp_path, 0)
    assert (len(images.train_indices), images.classes[images.validation_indices].tolist()) == (6, [1, 1, 1])


def test_load_dataset_accepts_class_named_train(tmp_path):
    write_class_directories(tmp_path, "train", "bus")
    assert load_dataset(tmp_path, 0).labels == ("bus", "train")


def test_load_dataset_reports_and_skips_unreadable_images(tmp_path, caplog):
    write_class_directories(tmp_path, "cat", "dog")
    (tmp_path / "cat/broken.png").write_bytes(b"")
    images = load_dataset(tmp_path, 0)
    assert len(images.train_indices) + len(images.validation_indices) == 6
    assert images.error_messages[0].startswith("cat/broken.png: ")
    assert "broken.png" in caplog.text


def test_load_dataset_rejects_single_class_and_empty_class(tmp_path):
    write_class_directories(tmp_path, "cat")
    with pytest.raises(DatasetError, match="two classes"):
        load_dataset(tmp_path, 0)
    (tmp_path / "dog").mkdir()
    with pytest.raises(DatasetError, match="'dog' has 0"):
        load_dataset(tmp_path, 0)


def test_load_dataset_converts_tensors_and_rejects_normalized_ones(sample_image):
    tensor = torch.tensor(sample_image).permute(2, 0, 1) / 255
    images = load_dataset([(tensor, index % 2) for index in range(6)], 0, labels=["even", "odd"])
    assert images.labels == ("even", "odd")
    assert np.array_equal(images.load_pixels(np.array([3]), Preprocessing(sample_image.shape[:2]))[0], sample_image)
    with pytest.raises(DatasetError, match="normalized"):
        load_dataset([(tensor - 0.5, index % 2) for index in range(6)], 0)


def test_load_dataset_distinguishes_classes_from_splits(tmp_path):
    write_class_directories(tmp_path / "a", "bus", "train/freight", "train/metro")
    assert load_dataset(tmp_path / "a", 0).labels == ("bus", "train")
    write_class_directories(tmp_path / "b", "train", "train/cat", "train/dog", "val/cat", "unsorted")
    assert load_dataset(tmp_path / "b", 0).labels == ("cat", "dog")


@pytest.mark.parametrize(
    ("targets", "message"), [([0, 1, 2], "Item 2 .* class 2,"), (["cat", "cow"], "Item 1 .* class 'cow',")]
)
def test_load_dataset_names_the_item_with_an_unknown_class(sample_image, targets, message):
    with pytest.raises(DatasetError, match=message):
        load_dataset([(sample_image, target) for target in targets], 0, labels=["cat", "dog"])


def test_load_dataset_removes_resized_and_reencoded_copies_from_validation(tmp_path):
    toy_vehicles.write_folders(tmp_path / "train", 4, seed=0, size=96)
    toy_vehicles.write_folders(tmp_path / "val", 2, seed=1, size=96)
    with Image.open(min(tmp_path.glob("train/tanker/*"))) as original:
        original.save(tmp_path / "val/tanker/copy.jpg", quality=70)
        original.resize((64, 64)).save(tmp_path / "val/tanker/copy.png")
    images = load_dataset(tmp_path, 0)
    assert images.duplicate_names == ("val/tanker/copy.jpg", "val/tanker/copy.png")
    assert (images.has_explicit_split, len(images.validation_indices)) == (True, 16)


@pytest.mark.parametrize("orientation", Image.Transpose)
def test_load_dataset_removes_reoriented_copies_of_the_same_class_from_validation(tmp_path, orientation):
    toy_vehicles.write_folders(tmp_path / "train", 4, seed=0, size=96)
    toy_vehicles.write_folders(tmp_path / "val", 1, seed=1, size=96)
    other_class = next(path for path in (tmp_path / "val").iterdir() if path.name != "tanker")
    with Image.open(min(tmp_path.glob("train/tanker/*"))) as original:
        for directory in (tmp_path / "val/tanker", other_class):
            original.transpose(orientation).save(directory / "copy.jpg", quality=70)
    assert load_dataset(tmp_path, 0).duplicate_names == ("val/tanker/copy.jpg",)


def test_load_dataset_splits_a_manifest_by_group_and_reads_several_labels(tmp_path):
    write_class_directories(tmp_path, "cat", "dog", image_count=6)
    rows = [f"{label}/{index}.JPG,{label},{index // 2}" for label in ("cat", "dog") for index in range(6)]
    (tmp_path / "m.csv").write_text("\n".join(["path,labels,group", *rows]))
    images = load_dataset(tmp_path / "m.csv", 0)
    assert (images.validation_indices % 6 // 2).tolist() in ([0] * 4, [1] * 4, [2] * 4)
    (tmp_path / "m.csv").write_text("\n".join(["path,labels,group", *rows, "cat/0.JPG,dog,0"]))
    assert load_dataset(tmp_path / "m.csv", 0).label_matrix.sum(1).tolist() == [2] + [1] * 11


def test_load_dataset_infers_one_bit_depth_for_all_images():
    images = load_dataset([(np.full((8, 8), 800 * index, np.uint16), index % 2) for index in range(6)], 0)
    assert images.bit_depth == 12
    assert images.load_pixels(np.array([1]), Preprocessing((8, 8))).max() == round(800 / 4095 * 255)


def test_load_dataset_finds_class_names_inside_wrappers(sample_image):
    class Pairs(list):
        def __init__(self, class_to_idx):
            super().__init__((sample_image + index, index % 2) for index in range(4))
            self.class_to_idx = class_to_idx

    subset = torch.utils.data.Subset(Pairs({"cat": 1, "dog": 0}), range(4))
    assert load_dataset(subset + subset, 0).labels == ("dog", "cat")
    with pytest.raises(DatasetError, match="differently"):
        load_dataset(subset + Pairs({"cat": 0, "dog": 1}), 0)
