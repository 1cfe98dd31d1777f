"""`seesay train` as a user runs it, and as it is killed."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from tests.processes import exposed_ports, family, private_folder, survivors
from tests.training.runs import metrics, weights

SEESAY = Path(sys.executable).with_name("seesay")
LONG = ["steps=300", "checkpoint_every=40", "workers=2", "zero=2", "dropout=0.1"]


def start(job_file, output):
    command = [SEESAY, "train", job_file, f"output={output}", *LONG]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)


def await_step(driver, output, step):
    while not (output / f"checkpoints/step-{step:09d}").exists():
        assert driver.poll() is None, driver.stderr.read()
        time.sleep(0.02)
    return family(driver.pid)


def test_a_misspelt_key_gives_one_line(job_file):
    done = subprocess.run([SEESAY, "train", job_file, "stepz=3"], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr == f"seesay: {job_file}: unknown key stepz; did you mean steps?\n"


@pytest.mark.system
def test_a_run_stopped_in_every_way_ends_as_an_undisturbed_one(job_file, tmp_path):
    calm, output = tmp_path / "calm", tmp_path / "disturbed"
    with start(job_file, calm) as driver:
        assert exposed_ports(await_step(driver, calm, 40)) == []
        assert driver.wait() == 0

    with start(job_file, output) as driver:  # Ctrl-C reaches the whole process group
        processes = await_step(driver, output, 40)
        os.killpg(driver.pid, signal.SIGINT)
        assert driver.wait(30) == 130
        assert survivors(processes) == []
        assert "Traceback" not in driver.stderr.read()

    with start(job_file, output) as driver:
        processes = await_step(driver, output, 120)
        next(p for p in processes if "RayTrainWorker" in " ".join(p.cmdline())).kill()
        assert driver.wait(60) == 1
        assert survivors(processes) == []
        assert driver.stderr.read().splitlines()[-1].startswith("seesay: training stopped")

    with start(job_file, output) as driver:
        processes = await_step(driver, output, 200)
        litter = private_folder(processes)
        driver.kill()

    with start(job_file, output) as driver:
        assert "resuming after step 2" in driver.stderr.read()
    assert metrics(output, "step") == list(range(1, 301))
    assert metrics(output) == metrics(calm)
    torch.testing.assert_close(weights(output), weights(calm), atol=0, rtol=0)
    psutil.wait_procs(processes, timeout=90)  # Ray's agents take a minute to notice a SIGKILL
    assert survivors(processes) == []
    shutil.rmtree(litter)
