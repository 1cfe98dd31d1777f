"""The main job, through the command line, as a new user meets it."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import seesay
from seesay.errors import SeesayError
from seesay_cli.main import main
from seesay_cli.run_demo import _claimed
from tests.processes import family, is_serving, survivors

CHECKOUT = Path(__file__).parent.parent
SEESAY = Path(sys.executable).with_name("seesay")


@pytest.mark.system
def test_the_demo_reports_and_leaves_nothing_running(demo):
    report = json.loads((demo.out / "report.json").read_text())
    for name in ("crossmod", "raanet"):
        assert (
            f"{report[name]['accuracy']:14.1%}{report[name]['accuracy_swapped']:16.1%}"
            in demo.output
        )
    assert report["serving"]['ray_seesay_requests_total{endpoint="answer",outcome="ok"}'] == 10
    assert "2×2" in demo.output
    assert "Traceback" not in demo.output
    assert demo.exposed == set()
    assert demo.left == []


@pytest.mark.system
def test_the_command_that_it_suggests_chats(demo):
    folder = demo.out.parent.parent
    command = shlex.split(demo.output.strip().splitlines()[-1])
    questions = ["how many red digits are there?", "what is its color?"]
    typed = "\n\n".join(questions)
    chat = subprocess.run(command, cwd=folder, input=typed, capture_output=True, text=True)
    model = seesay.load(folder / command[2])
    first = model.answer(demo.image, questions[0])
    second = model.answer(demo.image, questions[1], history=[(questions[0], first)])
    assert (chat.stdout, chat.stderr) == (f"{first}\n{second}\n", "")


@pytest.mark.parametrize("name", ["crossmod", "raanet"])
@pytest.mark.system
def test_python_and_the_commands_agree_with_the_demo(demo, name, capsys):
    folder, question = str(demo.out / name / "model"), "how many 7s are there?"
    report = json.loads((demo.out / "report.json").read_text())[name]
    for key, flags in (("accuracy", []), ("accuracy_swapped", ["--swap-images"])):
        assert main(["evaluate", folder, str(demo.out / "data" / "test"), "--json", *flags]) == 0
        assert json.loads(capsys.readouterr().out)["accuracy"] == report[key]

    model = seesay.load(folder)
    assert main(["ask", folder, str(demo.image), question]) == 0
    assert capsys.readouterr().out == model.answer(demo.image.read_bytes(), question) + "\n"
    likely, unlikely = model.rank(demo.image, question, ["one", "one red cyan flat two"])
    assert 0 > likely > unlikely


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("ask {model} {out}/absent.png why?", "absent.png"),
        ("ask {model} {out}/report.json why?", "report.json"),
        ("ask {out}/absent {image} why?", "no model folder"),
        ("ask {model} {image} ''", "question is empty"),
        ("evaluate {model} {out}/absent", "holds no shards"),
        ("train {out}/absent.yaml", "absent.yaml"),
        ("demo --quick --out {image}/under-a-file", "under-a-file"),
    ],
)
@pytest.mark.system
def test_a_mistake_gives_one_line(demo, command, cause, capsys):
    words = command.format(model=demo.out / "raanet" / "model", out=demo.out, image=demo.image)
    assert main(shlex.split(words)) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_full_demo_replaces_a_quick_one_and_nothing_else(tmp_path):
    def write(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text("{}")

    def left():
        return sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.*"))

    with _claimed(tmp_path, quick=True):
        write("raanet/model/config.json", "data/train/manifest.json")
    write("notes.txt", "raanet/model/README.md")
    with _claimed(tmp_path, quick=True):
        write("crossmod/job.yaml")
    with _claimed(tmp_path, quick=False):
        assert left() == ["notes.txt", "raanet/model/README.md"]
        assert not (tmp_path / "data/train").exists()

    with pytest.raises(SeesayError, match="not from a quick demo"), _claimed(tmp_path, quick=True):
        pass
    write("report.json")
    with pytest.raises(SeesayError, match="holds something else"), _claimed(tmp_path, quick=False):
        pass
    assert (tmp_path / "raanet").exists()


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "seesay_cli", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "seesay_cli.main" in imported
    assert not imported & {"torch", "numpy", "ray", "transformers", "pydantic", "fsspec"}


@pytest.mark.system
def test_git_installs_the_same_files_as_the_wheel(uv, wheel, tmp_path):
    """So the demo need not run again. A module that is not committed yet fails this."""

    def install(package, target):
        uv("pip", "install", "--python", sys.executable, "--no-deps", "--target", target, package)
        return {path.relative_to(target) for path in target.rglob("*")}

    from_git = install(f"git+{CHECKOUT.as_uri()}", tmp_path / "git")
    assert {Path("bin/seesay"), Path("seesay_cli/demo_jobs/raanet.yaml")} <= from_git
    from_wheel = install(wheel, tmp_path / "wheel")
    assert [path for path in from_git ^ from_wheel if not path.match("*.dist-info/*")] == []


@pytest.mark.system
def test_ctrl_c_while_serving_stops_everything(installed, demo, tmp_path):
    shutil.copytree(demo.out, tmp_path / "runs/demo")
    command = [installed, "demo", "--quick"]
    with subprocess.Popen(
        command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as run:
        processes = []
        while not is_serving(processes):
            assert run.poll() is None
            time.sleep(0.2)
            with suppress(psutil.NoSuchProcess):
                processes = [p for p in family(run.pid) if p.status() != psutil.STATUS_ZOMBIE]
        os.killpg(run.pid, signal.SIGINT)
        assert run.wait(60) == 130
        assert survivors(processes) == []
        assert "Traceback" not in run.stderr.read()
