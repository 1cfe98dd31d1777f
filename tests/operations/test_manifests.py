"""What the API server does not check: that the manifests fit each other, Ray and the image."""

import re
import shlex
import shutil
import tomllib

import pytest
from ray.serve.schema import ServeDeploySchema

from seesay.training.job import read_job
from seesay_serving.app import Settings
from tests.operations.manifests import CHECKOUT, K8S, containers, selects

DOCKERFILE = (CHECKOUT / "Dockerfile").read_text()
LOCKED = {
    package["name"]: package["version"]
    for package in tomllib.loads((CHECKOUT / "uv.lock").read_text())["package"]
}


def test_the_image_has_the_manifests_ray_and_user_and_torchs_cuda(manifests):
    assert {cluster["rayVersion"] for cluster in manifests.clusters.values()} == {LOCKED["ray"]}
    users = {pod["spec"]["securityContext"]["runAsUser"] for pod in manifests.pods.values()}
    assert users == {int(re.search(r"(?m)^USER (\d+)$", DOCKERFILE)[1])}
    toolkit = re.search(r"nvidia/cuda:(\d+\.\d+\.)\d+-devel", DOCKERFILE)[1]
    assert LOCKED["cuda-toolkit"].startswith(toolkit)


def test_the_build_context_holds_what_the_wheel_is_made_of():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed = [path for package in packages for path in (CHECKOUT / package).rglob("*.*")]
    needed += [CHECKOUT / project["project"]["readme"], CHECKOUT / "jobs/train.yaml"]
    sent = re.findall(r"(?m)^!(.+)$", (CHECKOUT / ".dockerignore").read_text())
    for path in needed:
        assert any(path.resolve().is_relative_to((CHECKOUT / kept).resolve()) for kept in sent)


@pytest.mark.parametrize(
    ("file", "overlay_name", "old", "new", "places"),
    [
        ("base", "cpu", "registry.example.com/seesay", "mine/image", 6),
        ("base", "s3", "registry.example.com/seesay", "mine/image", 6),
        ("base", "gpu", "/data/run/model", "/data/models/mine", 2),
        ("overlays/s3", "s3", "s3://your-bucket/run/model", "s3://mine/best", 2),
    ],
)
def test_one_line_sets_the_image_and_one_the_model(
    render, tmp_path, file, overlay_name, old, new, places
):
    copy = shutil.copytree(K8S, tmp_path / "k8s")
    settings = copy / file / "kustomization.yaml"
    assert settings.read_text().count(old) == 1
    settings.write_text(settings.read_text().replace(old, new))
    text = render(copy / "overlays" / overlay_name).text
    assert (text.count(old), text.count(new)) == (0, places)
    assert not re.search(r'image: seesay|"(OUTPUT|WORKERS|MODEL|REPLICA_GPUS)"|value: MODEL', text)


def test_the_job_fits_its_pods_and_trains_what_the_service_serves(manifests):
    _, _, file, *overrides = shlex.split(manifests.job["entrypoint"])
    job = read_job(file.replace("/app", str(CHECKOUT), 1), overrides)
    (application,) = manifests.serve_config["applications"]
    assert application["args"]["model"] == f"{job.output}/model"
    (workers,) = manifests.clusters["train"]["workerGroupSpecs"]
    gpus = manifests.container("train-worker")["resources"]["limits"].get("nvidia.com/gpu")
    assert job.workers == workers["replicas"] * (gpus or 1)
    assert job.data is None  # so it lies in the output, which every node reaches
    assert (job.metrics_host, job.metrics_port) == (
        "0.0.0.0",
        manifests.ports("train-head")["training"],
    )


def test_every_ray_pod_reaches_the_model_and_no_other_storage_is_needed(manifests):
    in_bucket = "s3://" in manifests.job["entrypoint"]
    claims = [claim["accessModes"] for claim in manifests.specs("PersistentVolumeClaim")]
    assert claims == ([] if in_bucket else [["ReadWriteMany"]])
    for name, pod in manifests.pods.items():
        if name != "train-submitter":
            (volume,) = pod["spec"]["volumes"]
            assert ("persistentVolumeClaim" in volume) != in_bucket
            for container in containers(pod):
                assert container["volumeMounts"] == [{"name": volume["name"], "mountPath": "/data"}]
                assert ("envFrom" in container) == in_bucket


def test_serve_knows_every_key_and_a_replica_fits_its_pod(manifests):
    config = ServeDeploySchema.model_validate(manifests.serve_config, extra="forbid")
    (application,) = config.applications
    (replica,) = application.deployments
    limits = manifests.container("serve-worker")["resources"]["limits"]
    assert replica.ray_actor_options.num_cpus == limits["cpu"]
    assert replica.ray_actor_options.num_gpus == limits.get("nvidia.com/gpu", 0)
    (workers,) = manifests.clusters["serve"]["workerGroupSpecs"]
    assert workers["maxReplicas"] > Settings(**application.args).max_replicas


def test_the_gpu_overlay_trains_on_several_pods(render):
    manifests = render(K8S / "overlays/gpu")
    assert manifests.clusters["train"]["workerGroupSpecs"][0]["replicas"] > 1
    assert manifests.container("train-worker")["resources"]["limits"]["nvidia.com/gpu"] >= 1


def test_tokens_and_keys_come_from_secrets_that_do_not_ship(manifests):
    assert not [found for found in manifests.objects if found["kind"] == "Secret"]
    assert "optional" not in manifests.text
    for cluster in manifests.clusters.values():
        assert cluster["authOptions"] == {"mode": "token", "secretName": "seesay"}
    key = {"secretKeyRef": {"name": "seesay", "key": "api_key"}}
    for pod in ("serve-head", "serve-worker"):
        assert manifests.environment(pod)["SEESAY_API_KEY"] == key


def test_every_container_has_limits_and_so_shared_memory_beyond_the_object_store(manifests):
    """KubeRay sizes /dev/shm by the memory limit, of which Ray's object store takes 30%."""
    for pod in manifests.pods.values():
        for container in containers(pod):
            assert {"cpu", "memory"} <= set(container["resources"]["limits"])
            assert "/dev/shm" not in str(container)
    assert not re.search("object-store-memory|plasma-directory", manifests.text)


def test_probes_ask_serve_need_no_program_and_allow_for_loading(manifests):
    worker = manifests.container("serve-worker")
    for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert worker[kind]["httpGet"] == {"path": "/-/healthz", "port": "serve"}
    assert manifests.ports("serve-worker")["serve"] == manifests.ports("serve-head")["serve"]
    startup = worker["startupProbe"]
    assert startup["periodSeconds"] * startup["failureThreshold"] >= 600


def test_a_pod_outlives_rays_draining(manifests):
    for pod in ("train-worker", "serve-worker"):
        draining_s = int(manifests.environment(pod)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert 100 < draining_s < manifests.pods[pod]["spec"]["terminationGracePeriodSeconds"]


def test_the_upgrade_strategy_is_named_and_its_cost_is_stated(manifests):
    strategy = manifests.service["upgradeStrategy"]["type"]
    paragraphs = (CHECKOUT / "docs/operations.md").read_text().split("\n\n")
    assert any(f"`{strategy}`" in paragraph and "spare" in paragraph for paragraph in paragraphs)


def test_a_drain_leaves_the_service_its_head_and_a_worker(manifests):
    for pod, node_type in [("serve-head", "head"), ("serve-worker", "worker")]:
        labels = manifests.pods[pod]["metadata"]["labels"] | {"ray.io/node-type": node_type}
        budgets = manifests.specs("PodDisruptionBudget")
        # A RayCluster has no scale subresource, so a budget can be only a whole minAvailable.
        assert [b["minAvailable"] for b in budgets if selects(b["selector"], labels)] == [1]


PORTS = {6379, 8000, 8080, 8265, 9400, 10001, 52365}


@pytest.mark.parametrize(
    ("at_home", "labels", "open_ports"),
    [
        (False, {}, {8000}),
        (False, {"app.kubernetes.io/component": "serve", "ray.io/is-ray-node": "yes"}, {8000}),
        (False, {"app.kubernetes.io/component": "kuberay-operator"}, {8000, 8265}),
        (False, {"app.kubernetes.io/name": "prometheus"}, {8000, 8080, 9400}),
        (True, {"app.kubernetes.io/component": "train"}, PORTS),
    ],
    ids=["outsider", "another-ray", "kuberay", "prometheus", "ray-and-submitter"],
)
def test_the_network_policy_shows_each_caller_only_its_ports(render, at_home, labels, open_ports):
    manifests = render(K8S / "overlays/gpu")
    (policy,) = manifests.specs("NetworkPolicy")
    assert (policy["podSelector"], policy["policyTypes"]) == ({}, ["Ingress"])

    def is_caller(peer):
        return (at_home or peer.get("namespaceSelector") == {}) and selects(
            peer["podSelector"], labels
        )

    reached = set()
    for rule in policy["ingress"]:
        if "from" not in rule or any(map(is_caller, rule["from"])):
            reached |= {port["port"] for port in rule["ports"]} if "ports" in rule else PORTS
    assert reached == open_ports
    assert not re.search("kind: Ingress|LoadBalancer|NodePort|enableIngress", manifests.text)


def test_a_monitor_finds_each_pod_that_has_metrics(manifests):
    scraped = {
        (name, manifests.ports(name)[endpoint["port"]])
        for monitor in manifests.specs("PodMonitor")
        for endpoint in monitor["podMetricsEndpoints"]
        for name, pod in manifests.pods.items()
        if selects(monitor["selector"], pod["metadata"]["labels"])
        and endpoint["port"] in manifests.ports(name)
    }
    assert scraped == {("serve-head", 8080), ("serve-worker", 8080), ("train-head", 9400)}
