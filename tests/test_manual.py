"""The docs: their links lead somewhere, and their examples work as they are written."""

import io
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from seesay.families import DEFAULT_BASE
from seesay.training.job import read_job
from seesay_cli.main import build_parser, main
from tests.data.helpers import noise, record, write_json, write_lines
from tests.manual import CHECKOUT, PAGES, examples, seesay_arguments, text_of
from tests.processes import free_ports

BIN = Path(sys.executable).parent
# These pages are followed from top to bottom, after the demo, with training cut to two steps.
FOLLOWED = "own-data", "attention", "serving", "inference", "kernel", "data", "pretrained"
LEFT_OUT = {
    r"^(make|source) ": "this environment exists",
    r"^(ray|serve) |s3://": "tests/training and tests/serving have a Ray head and an S3 server",
    r"visdial_1\.0_|mem_dials_": "they need a whole published data set",
}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        file = (CHECKOUT / page).parent / target if target else CHECKOUT / page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in text_of("README.md")] == []


@pytest.mark.parametrize("page", PAGES)
def test_every_command_parses_and_every_job_is_valid(page):
    for language, text in examples(page):
        if language == "python":
            compile(text, page, "exec")
        elif arguments := seesay_arguments(text):
            args = build_parser().parse_args(arguments)
            if "job" in args:
                read_job(CHECKOUT / args.job, args.overrides)


@pytest.fixture(scope="module")
def workplace(tmp_path_factory, tiny_t5, tiny_vlms, demo):
    """A checkout after the demo, with a reader's own files."""
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(CHECKOUT / "jobs", folder / "jobs")
    shutil.copytree(demo.out, folder / "runs/demo")

    shutil.copytree(tiny_vlms("smolvlm"), folder / DEFAULT_BASE)  # a folder goes before the hub

    (folder / "my").mkdir()
    names = "cat.jpg", "dog.jpg", "picture.png"
    for n, name in enumerate(names):
        for place in folder, folder / "my":
            noise(n).save(place / name)
    write_lines(folder / "my/train.jsonl", [record(name, name) for name in names[:2]])
    write_lines(folder / "my/val.jsonl", [record(name, name) for name in names[2:]])

    shutil.copytree(folder / "my", folder / "vqa-rad/images")
    rows = [{"image_name": name, "question": "what is it?", "answer": name} for name in names]
    for split in "train", "test":
        write_json(folder / f"vqa-rad/{split}set.json", rows)

    albums = ["comet-generated", "--train", "2", "--val", "0", "--test", "1", "--memories", "10"]
    assert main(["prepare", *albums, "--out", str(folder / "albums")]) == 0
    shutil.copy(folder / "albums/test/graphs.json", folder)
    (folder / "photos").mkdir()
    for media_id in set(re.findall(r'"media_id": ?(\d+)', (folder / "graphs.json").read_text())):
        noise(int(media_id)).save(folder / f"photos/{int(media_id):012d}.jpg")
    small = "prepare=null data=albums/train output=runs/comet steps=1 batch_size=1"
    command = ["train", "jobs/crossmod-edges.yaml", f"model.t5={tiny_t5}", *small.split()]
    subprocess.run([BIN / "seesay", *command], cwd=folder, check=True)
    return folder


@pytest.mark.system
@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in FOLLOWED)])
def test_a_reader_can_follow_the_page(page, workplace, monkeypatch):
    monkeypatch.chdir(workplace)
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")
    monkeypatch.setattr(sys, "stdin", io.StringIO("what is it?\n"))
    if page == "docs/attention.md" and not Path("runs/mine").exists():  # run by itself
        shutil.copytree("runs/demo/crossmod", "runs/mine")
    (port,), names, ran = free_ports(1), {}, 0
    with ExitStack() as servers:
        for language, text in examples(page):
            if any(re.search(pattern, text) for pattern in LEFT_OUT):
                continue
            text, ran = text.replace(":8000", f":{port}"), ran + 1
            match seesay_arguments(text):
                case None if language == "python":
                    exec(text, names)
                case None:
                    subprocess.run(["bash", "-ec", text], check=True)
                case ["serve", *arguments]:
                    servers.enter_context(server(*arguments, "--port", str(port)))
                case ["train", *arguments]:
                    subprocess.run(["seesay", "train", *arguments, "steps=2"], check=True)
                case arguments:
                    assert main(arguments) == 0, text
    assert ran


@contextmanager
def server(*arguments):
    command = ["seesay", "serve", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith("Serving")
            yield
        finally:
            process.terminate()
    assert process.returncode == 0
