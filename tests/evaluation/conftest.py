import json
from dataclasses import replace
from itertools import count

import pytest

from seesay.shards import ShardWriter
from seesay.shards.format import Manifest
from seesay.storage import Folder
from seesay_cli.main import main


@pytest.fixture
def write(tmp_path):
    """Writes JSON to a new file each time."""
    paths = (tmp_path / f"file{number}.json" for number in count())

    def to_file(value):
        path = next(paths)
        path.write_text(json.dumps(value))
        return path

    return to_file


@pytest.fixture
def seesay(capsys):
    """Runs the command with --json. Gives its JSON, or None if it failed, and standard error."""

    def run(*arguments):
        capsys.readouterr()
        status = main([*map(str, arguments), "--json"])
        out, err = capsys.readouterr()
        assert bool(status) == (not out)
        return json.loads(out) if out else None, err

    return run


@pytest.fixture
def shards(tmp_path):
    """Writes dialogs with the features that a model reads. A picture is named after its dialog."""
    urls = (str(tmp_path / f"shards{number}") for number in count())

    def write(model, dialogs, task="jsonl"):
        url, manifest = next(urls), Manifest(task=task, features=dict(model.features))
        ShardWriter(Folder(url), manifest).write(replace(d, image=d.image or d.id) for d in dialogs)
        return url

    return write
