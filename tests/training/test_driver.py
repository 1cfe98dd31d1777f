"""Real runs, on one private Ray."""

import os
import re
from itertools import chain, repeat

import pytest
import ray
from ray.core.generated.autoscaler_pb2 import ClusterConfig, NodeGroupConfig

from seesay.cluster import Placement, connect, place
from seesay.errors import SeesayError
from seesay.training import driver
from seesay.training.driver import train
from seesay.training.job import read_job
from tests.training.runs import assert_matches_plain_pytorch, interrupt, metrics

system = pytest.mark.system


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        with connect():
            yield


@system
def test_two_workers_give_the_result_of_a_plain_loop(job_file, tmp_path, capsys):
    job = read_job(job_file, [f"output={tmp_path}", "workers=2", "zero=2"])
    assert train(job) == f"{tmp_path}/model"
    assert capsys.readouterr().err.count("on 2 CPU worker(s), ZeRO-2, fp32\n") == 1
    assert_matches_plain_pytorch(tmp_path, job)


@system
def test_going_from_two_workers_to_one_and_back_loses_and_repeats_no_dialog(job_file, tmp_path):
    """An epoch is four steps, so both changes come in the middle of one."""
    times = []
    for workers, zero, unsaved in [(2, 0, 6), (1, 1, 9), (2, 3, 9)]:
        job = read_job(job_file, [f"output={tmp_path}", f"workers={workers}", f"zero={zero}"])
        train(job)
        assert_matches_plain_pytorch(tmp_path, job)
        times.append(metrics(tmp_path, "step_s"))
        interrupt(tmp_path, unsaved)
    assert times[2][:6] == times[0][:3] + times[1][3:6]  # so no leg began anew


@system
def test_an_unforeseen_error_leaves_its_traceback(job_file, tmp_path, monkeypatch):
    class Faulty(driver.Output):
        def prune(self, step):  # which only a worker calls
            raise KeyError("unforeseen")

    monkeypatch.setattr(driver, "Output", Faulty)
    with pytest.raises(SeesayError, match=r"KeyError: 'unforeseen' .*error-worker-0.txt"):
        train(read_job(job_file, [f"output={tmp_path}", "steps=1", "max_restarts=0"]))
    assert "Traceback" in (tmp_path / "error-worker-0.txt").read_text()


@system
def test_a_loss_that_is_not_finite_is_not_tried_again(job_file, tmp_path, capsys):
    with pytest.raises(SeesayError, match=r"^training stopped: at step \d .*learning_rate$"):
        train(read_job(job_file, [f"output={tmp_path}", "optimizer.learning_rate=1e30"]))
    assert "Restart" not in capsys.readouterr().err


@system
def test_a_run_says_that_it_waits_for_gpus_and_takes_what_comes(
    job_file, tmp_path, monkeypatch, capsys
):
    placements = chain([Placement(99, True, 1)], repeat(Placement(1, False, 1)))
    monkeypatch.setattr(driver, "place", lambda workers, device: next(placements))
    monkeypatch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "5")
    job = read_job(job_file, [f"output={tmp_path}", "max_restarts=0"])
    train(job)
    assert re.search(r"(?s)Waiting for 99 GPU.*found no room", capsys.readouterr().err)
    assert_matches_plain_pytorch(tmp_path, job)


def test_workers_run_at_the_commands_own_priority():
    assert ray.get(ray.remote(lambda: os.nice(0)).remote()) == os.nice(0)


def test_a_job_that_needs_gpus_does_not_fall_back_on_cores(job_file, tmp_path):
    with pytest.raises(SeesayError, match=r"workers is 99, but Ray has only \d GPU"):
        train(read_job(job_file, [f"output={tmp_path}", "device=gpu", "workers=99"]))


def test_gpus_that_the_autoscaler_could_add_count():
    """The last test on this cluster, which from here on takes itself for one that can grow."""
    group = NodeGroupConfig(name="gpus", resources={"CPU": 8, "GPU": 4}, max_count=8)
    config = ClusterConfig(node_group_configs=[group]).SerializeToString()
    ray._private.worker.global_worker.gcs_client.report_cluster_config(config)
    assert (place(32).workers, place(32).on_gpus) == (32, True)
    with pytest.raises(SeesayError, match="workers is 33, but Ray has only 32 GPU"):
        place(33)
