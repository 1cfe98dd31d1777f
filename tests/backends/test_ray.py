"""Each private name of Ray's that seesay relies on is still there, and still means the same."""

import inspect
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import ray
from ray._private import node, ray_constants, worker
from ray.serve import context, metrics
from ray.serve._private import client, replica
from ray.serve.config import HTTPOptions
from ray.train.torch import TorchTrainer
from ray.train.v2._internal import exceptions
from ray.train.v2._internal.execution.storage import StorageContext
from ray.train.v2.api.config import RunConfig

from seesay.backends import local_ray, ray_state
from seesay.cluster import connect, is_private


def python(code, **variables):
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, env=os.environ | variables, text=True).strip()


def test_the_backends_are_imported_only_when_used():
    users = "seesay.cluster, seesay.evaluation, seesay.prepare, seesay.training.driver"
    loaded = "sorted(m for m in sys.modules if m.startswith(('seesay.backends.', 'deepspeed')))"
    assert python(f"import sys, {users}, seesay_cli.main; print({loaded})") == "[]"


@pytest.mark.parametrize("part", [*local_ray.LEFT_OUT, "node:Node.kill_all_processes"])
def test_ray_still_calls_each_part_that_is_left_out(part):
    name = part.replace(":", ".").rpartition(".")[2]
    with local_ray._patched(part):  # which raises if there is no such part
        source = inspect.getsource(node) + inspect.getsource(worker)
    assert source.count(name) > source.count(f"def {name}")


def test_a_private_ray_tells_of_its_node_and_is_unpatched_afterwards(monkeypatch):
    def patched():
        return dict(vars(node.Node)), worker.listen_error_messages, ray_constants.ENABLE_RAY_CLUSTER

    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    before = patched()
    with connect():
        (only,) = ray.nodes()
        assert is_private() and only["NodeManagerAddress"] == "127.0.0.1"
        assert ray_state.lasting_nodes() == [only["Resources"]]
        assert ray_state.autoscaler_limits() == {}
        monkeypatch.setattr(ray_state.state, "get_draining_nodes", lambda: {only["NodeID"]: 0})
        assert ray_state.lasting_nodes() == []
    assert patched() == before and not is_private()


def test_a_trimmed_trainer_lacks_two_callbacks_and_rays_handler_of_ctrl_c(tmp_path):
    def callbacks():
        return {type(callback).__name__ for callback in trainer._create_default_callbacks()}

    trainer = TorchTrainer(lambda: None, run_config=RunConfig(storage_path=str(tmp_path)))
    usual, attributes = callbacks(), set(vars(trainer))
    local_ray.trim_trainer(trainer)
    assert usual - callbacks() == set(local_ray.LEFT_OUT_OF_TRAINING)
    source = inspect.getsource(inspect.getmodule(TorchTrainer.fit))
    replaced = vars(trainer).keys() - attributes
    assert len(replaced) == 2 and all(f"self.{name}(" in source for name in replaced)


def test_ray_trains_two_failures_to_start_are_recognized(tmp_path):
    assert ray_state.is_startup_timeout(exceptions.WorkerGroupStartupTimeoutError(num_workers=2))
    assert not ray_state.is_startup_timeout(exceptions.WorkerGroupStartupFailedError("other"))
    storage = StorageContext(tmp_path, "run")
    for marker in (tmp_path / "run").iterdir():  # as on a node that does not see the folder
        marker.unlink()
    with pytest.raises(RuntimeError, match="Unable to set up cluster storage"):
        storage._check_validation_file()


def test_a_replicas_own_port_goes_to_loopback(monkeypatch):
    assert replica.add_port_to_grpc_server
    assert 'add_port_to_grpc_server(self._server, "[::]:0")' in inspect.getsource(replica)
    monkeypatch.setattr(replica, "add_port_to_grpc_server", lambda *arguments: arguments)
    local_ray.keep_replica_on_loopback()
    assert replica.add_port_to_grpc_server("server", "[::]:0") == ("server", "127.0.0.1:0")


def test_serves_client_knows_the_proxys_host(monkeypatch):
    joined = object.__new__(client.ServeControllerClient)
    joined._http_config = HTTPOptions(host="127.0.0.2")
    monkeypatch.setattr(context, "_get_global_client", lambda: joined)
    assert ray_state.serve_host() == "127.0.0.2"


def test_the_clusters_token_becomes_a_header():
    """In a new process, since Ray reads its token once."""
    code = "from seesay.backends.ray_state import auth_headers; print(*auth_headers().values())"
    assert python(code, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="a-test") == "Bearer a-test"


def test_a_counter_can_start_at_zero():
    counter, recorded = metrics.Counter("seesay_test_total", tag_keys=("outcome",)), []
    with pytest.raises(ValueError, match="must be >0"):  # or `inc` would do
        counter.inc(0, {"outcome": "ok"})
    counter._metric = SimpleNamespace(record=lambda count, tags: recorded.append((count, tags)))
    ray_state.add_to_counter(counter, 0, {"outcome": "ok"})
    assert recorded == [(0, {"outcome": "ok"})]
