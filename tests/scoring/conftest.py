import json
from itertools import count

import pytest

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
