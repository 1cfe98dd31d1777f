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
from types import SimpleNamespace

import psutil
import pytest

import seesay
from seesay.errors import SeesayError
from seesay_cli.main import main
from seesay_cli.run_demo import _claimed
from tests.processes import exposed_ports, family, survivors

CHECKOUT = Path(__file__).parent.parent
SEESAY = Path(sys.executable).with_name("seesay")


def is_serving(processes):
    return any("Replica" in " ".join(process.cmdline()) for process in processes)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """A finished quick demo, with all that it started and the ports that those exposed."""
    folder = tmp_path_factory.mktemp("demo")
    started, exposed, looks = set(), set(), 0
    with (folder / "log").open("w") as log:
        run = subprocess.Popen([SEESAY, "demo", "--quick"], cwd=folder, stdout=log, stderr=log)
        while run.poll() is None:
            with suppress(psutil.NoSuchProcess, AssertionError):  # at times nothing listens
                started.update(processes := family(run.pid))
                exposed.update(exposed_ports(processes))
                looks += is_serving(processes)
            time.sleep(0.5)
    output = (folder / "log").read_text()
    assert run.returncode == 0, output
    assert looks
    out = folder / "runs" / "demo"
    image = out / "data" / "test" / "images" / "test-00000.png"
    left = survivors(started)
    return SimpleNamespace(out=out, output=output, exposed=exposed, left=left, image=image)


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


@pytest.fixture(scope="module")
def uv(program):
    return lambda *words: subprocess.run([program("uv"), "-q", *words], cwd=CHECKOUT, check=True)


@pytest.fixture(scope="module")
def wheel(uv, tmp_path_factory):
    uv("build", "--out-dir", folder := tmp_path_factory.mktemp("wheel"))
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def installed(uv, wheel, tmp_path_factory):
    """A folder with the wheel and only its dependencies in `env`, where the quick demo has run."""
    folder = tmp_path_factory.mktemp("installed")
    uv("export", "--frozen", "--no-hashes", "--no-emit-project", "-o", folder / "locked.txt")
    uv("venv", "--python", sys.executable, folder / "env")
    uv("pip", "install", "--python", folder / "env", "-c", folder / "locked.txt", wheel)
    subprocess.run([folder / "env/bin/seesay", "demo", "--quick"], cwd=folder, check=True)
    yield folder
    shutil.rmtree(folder / "env")  # gigabytes, which pytest would keep for three sessions


@pytest.mark.system
def test_the_demo_runs_when_installed_elsewhere(installed):
    assert json.loads((installed / "runs/demo/report.json").read_text())["serving"]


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
def test_ctrl_c_while_serving_stops_everything(installed):
    command = [installed / "env/bin/seesay", "demo", "--quick"]
    with subprocess.Popen(
        command, cwd=installed, stderr=subprocess.PIPE, text=True, start_new_session=True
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
