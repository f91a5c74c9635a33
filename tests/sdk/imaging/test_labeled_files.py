import os
from collections import Counter

import pytest

from sdk.errors import DatasetError
from sdk.imaging.directories import list_images
from sdk.imaging.labeled_files import match_labels, read_evaluation_files, read_training_files


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.mark.parametrize("splits", [("train", "eval"), ("Training_Set", "val2017"), ("seg_train", "segVal")])
def test_read_training_files_recognizes_splits_and_reports_the_rest(tmp_path, splits, caplog):
    create_files(tmp_path, *(f"{split}/{label}/0.png" for split in (*splits, "extra") for label in "ab"))
    create_files(tmp_path, f"{splits[0]}/a/scan.DCM")
    dataset = read_training_files(tmp_path)
    assert (dataset.labels, [file.split for file in dataset.files]) == (("a", "b"), ["train", "train", "val", "val"])
    assert "'extra' is not used" in caplog.text
    assert "1 .dcm" in caplog.text


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["x/a", "x/b", "y/a", "y/b"], "ambiguous"),
        (["train1/a", "train2/a"], "two training directories"),
        (["\u00e9", "e\u0301"], "normalization"),
        ([os.fsdecode(b"\xe0"), "a"], "UTF-8"),
    ],
)
def test_read_training_files_rejects_ambiguous_directories(tmp_path, names, message):
    create_files(tmp_path, *(f"{name}/0.png" for name in names))
    with pytest.raises(DatasetError, match=message):
        read_training_files(tmp_path)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_manifest_is_read_as_spreadsheets_save_it(tmp_path, delimiter):
    create_files(tmp_path, "x/0.png", "1.png", "2.png")
    text = (
        '\ufeffTitle\r\n\r\nFile name,Labels ,Split,\r\nx\\0.png,"b; a",Train,\r\n,,,\r\n1.png,,train\r\n2.png,a,test'
    )
    (tmp_path / "m.csv").write_bytes(text.replace(",", delimiter).encode())
    files = read_training_files(tmp_path / "m.csv").files
    assert [(file.name, file.labels, file.row) for file in files] == [("x/0.png", ("b", "a"), 4), ("1.png", (), 6)]
    assert [file.name for file in read_evaluation_files(tmp_path / "m.csv", ["a", "b"]).files] == ["2.png"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label,gruop\n0.png,a,1", "row 1: unknown column 'gruop'"),
        ("path,label\n0.png,a\n9.png,a", "row 3: there is no file '9.png'"),
        ("path,label,split\n0.png,a,train\n1.png,b,val", "row 3: the label 'b' occurs in validation"),
        ("path,label\n0.png,a\n0.png,b", "row 3: .* in row 2"),
        ("path,label\n0.png,cat\n1.png,Cat", "row 3: .* spelled 'cat'"),
        ("path,label\n0.png,", "row 2: the label is empty"),
    ],
)
def test_manifest_error_names_the_row(tmp_path, text, message):
    create_files(tmp_path, "0.png", "1.png")
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(DatasetError, match=message):
        read_training_files(tmp_path / "m.csv")


def test_match_labels_converts_numbers():
    assert match_labels(["0", "1", "2"], ["cat", "dog"]) == {"0": "cat", "1": "dog"}
    assert match_labels(["0", "1"], ["01", "02"]) == {"1": "01"}


def test_list_images_has_no_depth_limit(tmp_path):
    directories = [tmp_path]
    for _ in range(1100):
        directories.append(directories[-1] / "a")
        directories[-1].mkdir()
    create_files(directories[-1], "0.png", "0.dng")
    skipped_counts = Counter()
    try:
        assert list(list_images(tmp_path, skipped_counts)) == [directories[-1] / "0.png"]
        assert skipped_counts == {".dng": 1}
    finally:  # shutil.rmtree is recursive
        for path in directories[-1].iterdir():
            path.unlink()
        for directory in reversed(directories[1:]):
            directory.rmdir()
