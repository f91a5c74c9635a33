import pytest
from PIL import Image

from sdk.errors import InvalidArgumentError
from sdk.methods.eeac.user_masks import read_user_masks


def test_read_user_masks_rejects_oversize_file_from_its_header(tmp_path):
    path = tmp_path / "masks.png"
    Image.new("1", (4000, 3000)).save(path)
    path.write_bytes(path.read_bytes()[:100])  # decoding would fail with another message
    with pytest.raises(InvalidArgumentError, match=r"shape \(3000, 4000\)"):
        read_user_masks(path, (40, 30), (0, 0, 40, 30), (8, 8))
