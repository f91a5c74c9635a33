import pytest

from sdk.core.locks import open_locked
from sdk.errors import OutputError


def test_open_locked_excludes_second_writer_until_closed(tmp_path):
    path = tmp_path / "records.jsonl"
    with open_locked(path) as file:
        file.write(b"first\n")
        with pytest.raises(OutputError, match="Another run"):
            open_locked(path)
    with open_locked(path) as file:
        assert file.read() == b"first\n"
