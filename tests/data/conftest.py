from itertools import count

import pytest

from seesay.prepare import prepare
from seesay.shards import ShardSet


@pytest.fixture
def prepared(tmp_path):
    """Prepares into a new folder each time, and opens the first split."""
    folders = (tmp_path / f"out{number}" for number in count())

    def run(task, **settings):
        settings = {key: str(v) if hasattr(v, "parent") else v for key, v in settings.items()}
        return ShardSet(prepare({"task": task, **settings}, next(folders))[0])

    return run
