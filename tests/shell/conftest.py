from collections.abc import AsyncIterator, Iterator
from contextlib import closing
from pathlib import Path

import pytest

from tests.shell.harness import Batch
from toolwave.dispatcher.output.spool import Spool


@pytest.fixture
def workspace(tmp_path: Path) -> Path:
    folder = tmp_path.resolve() / "workspace"
    (folder / "sub").mkdir(parents=True)
    (folder / "a.txt").write_text("x\n")
    return folder


@pytest.fixture
def outside(tmp_path: Path) -> Path:
    folder = tmp_path.resolve() / "outside"
    folder.mkdir()
    (folder / "kept.txt").write_text("kept\n")
    return folder


@pytest.fixture
async def batch(workspace: Path) -> AsyncIterator[Batch]:
    async with Batch(workspace) as batch:
        yield batch


@pytest.fixture
def spool() -> Iterator[Spool]:
    with closing(Spool()) as spool:
        yield spool
