"""A new model and a new task, each added to a copy of the package as one file and one line."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import torch
from PIL import Image

import seesay
from seesay.dialog import Prompt
from seesay.inference.generation import Decoding, generate
from seesay.inference.ranking import rank
from tests.serving.live import encoded, events
from tests.toy_corpus import ToyCorpus
from tests.toy_model import END, ToyConfig, ToyDecoder
from tests.toy_task import COLOURS, QUESTION

SEESAY = Path(sys.executable).with_name("seesay")
# The file, where it goes, the file with its table, and its line there.
ADDITIONS = [
    ("toy_model.py", "models/toy.py", "models/folder.py", '"toy": "seesay.models.toy:ToyDecoder",'),
    ("toy_task.py", "tasks/toy.py", "tasks/__init__.py", '"colours": "seesay.tasks.toy:Colours",'),
]
JOB = """
output: run
prepare: {task: colours, train: 18, darkest: 180}
model: {name: toy, hidden_size: 32}
optimizer: {learning_rate: 0.01, decay: none}
validation: {metric: error_rate, every: 5}
steps: 40
batch_size: 6
"""


def test_the_scheduler_decodes_a_decoder_only_model_as_it_would_run_with_no_cache():
    torch.manual_seed(0)
    corpus = ToyCorpus()
    model = ToyDecoder.create(ToyConfig(), corpus).eval()
    with torch.no_grad():
        model.head.bias[128:END] = -torch.inf  # it writes ASCII, so its text gives its tokens
        model.head.bias[END] = 1  # and ends soon, so that requests come and go
    prompts = [Prompt(dialog, n) for dialog in corpus.dialogs for n in range(2)]
    for beams in 1, 3:
        decoding = Decoding(max_tokens=200, beams=beams, confidence=True)
        turns = generate(model, prompts, slots=3 * beams, decoding=decoding)
        assert len({len(turn.answer) for turn in turns}) > 2
        scores = rank(model, prompts, [[turn.answer] for turn in turns])
        found = torch.tensor([[turn.confidence] for turn in turns], dtype=torch.float64).log()
        torch.testing.assert_close(found.float(), torch.tensor(scores), atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """Where, and with what variables, the command and Ray's processes find the copy."""
    folder = tmp_path_factory.mktemp("extended")
    package = shutil.copytree(Path(seesay.__file__).parent, folder / "source/seesay")
    for file, place, table, line in ADDITIONS:
        shutil.copy(Path(__file__).with_name(file), package / place)
        before, start, after = (package / table).read_text().partition("LazyClasses(\n    {\n")
        (package / table).write_text(f"{before}{start}        {line}\n{after}")
    variables = os.environ | {"PYTHONPATH": str(package.parent)}
    for name in "RAY_ADDRESS", "SEESAY_API_KEY":
        variables.pop(name, None)
    return {"cwd": folder, "env": variables, "text": True}


@pytest.fixture(scope="module")
def run(extended):
    (extended["cwd"] / "job.yaml").write_text(JOB)
    subprocess.run([SEESAY, "train", "job.yaml"], check=True, **extended)
    return extended["cwd"] / "run"


def test_the_tasks_fields_are_command_line_options(extended):
    usage = subprocess.check_output([SEESAY, "prepare", "colours", "--help"], **extended)
    assert re.search(r"--darkest N +of 255 \(default: 100\)", usage)


@pytest.mark.system
def test_training_exports_the_model_with_the_lowest_error_rate(extended, run):
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    rates = {r["step"]: r["validation"]["error_rate"] for r in records if "validation" in r}
    exported = json.loads((run / "model/training.json").read_text())["step"]
    assert exported == min(rates, key=rates.get) < max(rates)  # the lowest, and not just the last
    assert rates[exported] == 0 and max(rates.values()) > 0.5

    command = [SEESAY, "evaluate", "run/model", "run/data/test", "--swap-images", "--json"]
    swapped = json.loads(subprocess.check_output(command, **extended))
    assert swapped["error_rate"] > 0.2  # it reads the picture
    assert swapped["error_rate"] + swapped["error_rate_gain"] == pytest.approx(0)


@pytest.mark.system
def test_the_model_is_served(extended, run):
    def asking(colour):
        channels = tuple(220 * (colour == each) for each in COLOURS)
        Image.new("RGB", (32, 32), channels).save(file := io.BytesIO(), "PNG")
        return {"image": encoded(file.getvalue()), "question": QUESTION}

    command = [SEESAY, "serve", "run/model", "--port=0", "--slots=4"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, **extended) as server:
        try:
            url = re.search(r"http://\S+", server.stdout.readline())[0]
            client = httpx.Client(base_url=url, trust_env=False, timeout=120)
            bodies = [asking(colour) | {"beams": beams} for beams in (1, 2) for colour in COLOURS]
            with ThreadPoolExecutor(len(bodies)) as pool:
                replies = pool.map(lambda body: client.post("/v1/answer", json=body), bodies)
                assert tuple(reply.json()["answer"] for reply in replies) == COLOURS * 2
            *pieces, _ = events(client.post("/v1/answer", json=asking("blue") | {"stream": True}))
            assert [piece["delta"] for piece in pieces] == list("blue")
            ranked = client.post("/v1/rank", json=asking("green") | {"options": COLOURS})
            assert ranked.json()["ranks"][1] == 1
        finally:
            server.terminate()
        assert server.wait(120) == 0
