from export.quantization.precision.samples import CalibrationSamples


def test_calibration_samples_of_manifest_equal_those_of_class_directories(toy_data, toy_images, tmp_path):
    manifest = tmp_path / "images.csv"
    manifest.write_text("\n".join(["path,label", *(f"{path},{path.parent.name}" for path in toy_images)]))
    labels = sorted({path.parent.name for path in toy_images})
    samples = CalibrationSamples.from_directory(manifest, labels)
    assert samples == CalibrationSamples.from_directory(toy_data / "test", labels)
    assert sorted([*samples.calibration, *samples.held_out]) == toy_images
    assert samples.truth == [path.parent.name for path in samples.held_out]
    assert CalibrationSamples.from_directory(manifest, labels[1:]).truth is None
