"""`seesay train` as a user runs it, and as it is killed."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from seesay.training.job import read_job
from tests.processes import exposed_ports, family, private_folder, survivors, wait_for
from tests.training.runs import assert_same_run, metrics

SEESAY = Path(sys.executable).with_name("seesay")
LONG = ["steps=600", "checkpoint_every=25", "workers=2", "zero=2", "dropout=0.1"]


class Run:
    def __init__(self, job_file, output):
        self.output, self.log = output, output.with_suffix(".log")
        self.command = [SEESAY, "train", job_file, f"output={output}", *LONG]
        self.processes = set()

    @contextmanager
    def started(self):
        with self.log.open("w") as log:
            self.driver = subprocess.Popen(self.command, stderr=log, start_new_session=True)
        try:
            yield self.driver
        finally:
            if self.driver.poll() is None:
                self.driver.send_signal(signal.SIGINT)
            self.driver.wait(60)
            print(self.log.read_text())

    def wait_for(self, condition):
        wait_for(condition, self.driver)
        self.processes |= set(family(self.driver.pid))

    def checkpoints(self):
        return sorted(int(path.name[5:]) for path in self.output.glob("checkpoints/step-*"))

    def starts(self):
        """The step after which each group of workers has begun."""
        lines = re.findall(r"Training .*fp32(?:, resuming after step (\d+))?", self.log.read_text())
        return [int(step or 0) for step in lines]

    def train_on(self, groups=1):
        """Until the driver's latest group of workers has written a checkpoint."""
        self.wait_for(lambda: len(self.starts()) == groups)
        start = self.starts()[-1]
        self.wait_for(lambda: max(self.checkpoints(), default=0) > start)

    def workers(self):
        alive = survivors(family(self.driver.pid))
        return [process for process in alive if "RayTrainWorker" in " ".join(process.cmdline())]

    def scrape(self):
        config = yaml.safe_load((self.output / "prometheus.yml").read_text())
        (target,) = config["scrape_configs"][0]["static_configs"][0]["targets"]
        text = httpx.get(f"http://{target}/metrics", trust_env=False, timeout=60).text
        samples = [s for metric in text_string_to_metric_families(text) for s in metric.samples]
        assert {sample.labels["run"] for sample in samples} == {str(self.output)}
        return {sample.name.removeprefix("seesay_train_"): sample.value for sample in samples}

    def freeze_in_a_save(self):
        workers = self.workers()

        def saving():
            return any(self.output.glob("checkpoints/.partial-*/new/model.safetensors"))

        while True:
            wait_for(saving, self.driver, every_s=0.001)
            for worker in workers:
                worker.suspend()
            wait_for(lambda: all(worker.status() == psutil.STATUS_STOPPED for worker in workers))
            if saving():
                return workers
            for worker in workers:
                worker.resume()


def test_a_misspelt_key_gives_one_line(job_file):
    done = subprocess.run([SEESAY, "train", job_file, "stepz=3"], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr == f"seesay: {job_file}: unknown key stepz; did you mean steps?\n"


@pytest.mark.system
def test_a_run_stopped_in_every_way_ends_as_an_undisturbed_one(job_file, ranks, tmp_path):
    run = Run(job_file, tmp_path / "disturbed")
    with run.started() as driver:
        run.train_on()
        assert exposed_ports(run.processes) == []
        run.workers()[0].kill()

        run.train_on(groups=2)
        run.workers()[1].terminate()  # it saves, so the next group goes on from the very step
        run.wait_for(lambda: len(run.starts()) == 3)
        assert run.starts()[-1] == metrics(run.output, "step")[-1]

        run.train_on(groups=3)
        run.wait_for(lambda: run.scrape()["step"] > run.starts()[-1])
        seen = run.scrape()
        assert (seen["restarts_total"], seen["steps"]) == (2, 600)
        assert min(seen[name] for name in ("loss", "tokens_per_second", "memory_bytes")) > 0
        for process in family(driver.pid):  # as Slurm and systemd do
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        assert driver.wait(120) == 143
    assert survivors(run.processes) == []
    assert f"Step {metrics(run.output, 'step')[-1]} is saved" in run.log.read_text()

    with run.started() as driver:
        run.train_on()
        litter = private_folder(family(driver.pid))
        frozen = run.freeze_in_a_save()
        second = subprocess.run(run.command, capture_output=True, text=True)
        assert f"another run is writing to {run.output} (process {driver.pid} on" in second.stderr
        for process in (driver, *frozen):
            process.kill()
    orphans, run.processes = run.processes, set()

    with run.started() as driver:  # Ctrl-C reaches the whole process group
        run.train_on()
        os.killpg(driver.pid, signal.SIGINT)
        assert driver.wait(60) == 130
    assert survivors(run.processes) == []
    assert "Traceback" not in run.log.read_text()

    # These two need no Ray, whose workers must have done just the same.
    for output in (run.output, tmp_path / "calm"):
        ranks.train(read_job(job_file, [f"output={output}", *LONG]))
    assert_same_run(run.output, tmp_path / "calm")
    assert not any(run.output.rglob(".*"))
    psutil.wait_procs(orphans, timeout=90)  # Ray's agents take a minute to notice a SIGKILL
    assert survivors(orphans) == []
    shutil.rmtree(litter)
