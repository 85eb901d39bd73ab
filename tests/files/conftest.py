import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.files.calls import Files


@pytest.fixture
def files(tmp_path: Path) -> Iterator[Files]:
    (root := tmp_path.resolve() / "work").mkdir()
    yield Files(root)
    shutil.rmtree(root)  # Pytest keeps old folders, and some tests make huge files.


@pytest.fixture
def outside(tmp_path: Path) -> Path:
    """A folder beside the workspace, whose name starts with the workspace's."""
    (folder := tmp_path.resolve() / "work-other").mkdir()
    (folder / "a.txt").write_text("old secret")
    return folder
