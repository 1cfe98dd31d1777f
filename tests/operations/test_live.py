"""The CPU overlay at work: one local Ray stands for its pods, and the tests for its operators."""

import base64
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml

import seesay
from seesay.training.job import read_job
from seesay.training.monitor import Monitor
from tests.operations.manifests import CHECKOUT, K8S
from tests.operations.programs import Prometheus, eventually, running
from tests.processes import free_ports, ray_head

pytestmark = pytest.mark.system

SECRET = {"auth_token": "ray-token-of-this-test", "api_key": "api-key-of-this-test"}
SERVING, TRAINING = (
    (K8S / f"base/dashboards/{name}.json").read_text() for name in ("serving", "training")
)
QUESTION, OPTIONS = "what is its color?", ["red", "it is a two"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Stands for the volume."""
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def cpu(render, data):
    copy = shutil.copytree(K8S, data / "k8s")
    settings = copy / "base/kustomization.yaml"
    settings.write_text(settings.read_text().replace("=/data/", f"={data}/"))
    return render(copy / "overlays/cpu")


@pytest.fixture(scope="module")
def ports():
    """In place of the pods' own, by name."""
    names = ["gcs", "dashboard", "agent", "metrics", "serve", "training", "gpu", "prometheus"]
    return SimpleNamespace(**dict(zip(names, free_ports(len(names)), strict=True)))


@pytest.fixture(scope="module")
def dashboard(data, ports):
    """A client of the Ray head's dashboard, such as KubeRay has."""
    options = "--num-cpus=8", "--num-gpus=0", f"--metrics-export-port={ports.metrics}"
    secrets = {"RAY_AUTH_TOKEN": SECRET["auth_token"], "SEESAY_API_KEY": SECRET["api_key"]}
    variables = secrets | {"OMP_NUM_THREADS": "1", "RAY_AUTH_MODE": "token"}
    with ray_head(data, ports.gcs, ports.dashboard, ports.agent, *options, **variables):
        # The probe that KubeRay injects, which has no token.
        eventually(lambda: http_client(ports.agent).get("/api/healthz").raise_for_status())
        yield http_client(ports.dashboard, SECRET["auth_token"])


@pytest.fixture(scope="module")
def prometheus(program, cpu, data, ports):
    """One that scrapes as prometheus-operator would have it, and has the alerts."""
    scrapes = []
    for monitor in (found for found in cpu.objects if found["kind"] == "PodMonitor"):
        (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
        hosts = [f"127.0.0.1:{getattr(ports, endpoint['port'])}"]
        hosts += [f"127.0.0.1:{ports.gpu}"] * (endpoint["port"] == "training")
        labels = {"namespace": "seesay", "container": "ray", "endpoint": endpoint["port"]}
        scrape = {
            "job_name": f"seesay/{monitor['metadata']['name']}",
            "static_configs": [{"targets": hosts, "labels": labels}],
            "relabel_configs": endpoint.get("relabelings", []),
        }
        if credentials := endpoint.get("authorization", {}).get("credentials"):
            assert credentials["name"] == "seesay"
            scrape["authorization"] = {"credentials": SECRET[credentials["key"]]}
        scrapes.append(scrape)
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
        "rule_files": ["rules.yml"],
        "scrape_configs": scrapes,
    }
    (data / "prometheus.yml").write_text(yaml.safe_dump(config))
    (data / "rules.yml").write_text(yaml.safe_dump(*cpu.specs("PrometheusRule")))
    command = [
        program("prometheus"),
        f"--config.file={data}/prometheus.yml",
        f"--storage.tsdb.path={data}/series",
        f"--web.listen-address=127.0.0.1:{ports.prometheus}",
    ]
    with running(command, data / "prometheus.log"):
        client = Prometheus(ports.prometheus)
        eventually(client.alerts)
        yield client


def http_client(port, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    url = f"http://127.0.0.1:{port}"
    return httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)


@pytest.fixture(scope="module")
def submit(cpu, dashboard, ports, tiny_t5):
    """Submits the entrypoint, made small. Gives a function that waits for the job's status."""
    overrides = {
        "metrics_host": "127.0.0.1",
        "metrics_port": ports.training,
        "model.t5": tiny_t5,
        "prepare.features": '["patches,size=32,layer=2"]',
        **{f"prepare.{split}": 4 for split in ("train", "val", "test")},
        "validation.every": 4,
        "align.steps": 2,
    }
    words = shlex.split(cpu.job["entrypoint"].replace("/app/", f"{CHECKOUT}/"))
    words += [f"{key}={value}" for key, value in overrides.items()]

    def start(steps):
        job = {"entrypoint": shlex.join([*words, f"steps={steps}"])}
        reply = eventually(lambda: dashboard.post("/api/jobs/", json=job).raise_for_status())
        path = f"/api/jobs/{reply.json()['submission_id']}"

        def ended():
            status = dashboard.get(path).json()["status"]
            assert status not in ("PENDING", "RUNNING")
            return status, dashboard.get(f"{path}/logs").json()["logs"]

        return lambda: eventually(ended)

    return start


@pytest.fixture(scope="module")
def model(cpu, submit, data):
    """What the job trains, while the service's head waits for it."""
    (waiting,) = cpu.pods["serve-head"]["spec"]["initContainers"]
    environment = {variable["name"]: variable["value"] for variable in waiting["env"]}
    environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

    def complained():
        assert "FileNotFoundError" in (data / "waiting.log").read_text()

    with running(waiting["command"], data / "waiting.log", env=environment) as process:
        eventually(complained)
        assert process.poll() is None
        status, log = submit(steps=4)()
        assert status == "SUCCEEDED", log
        assert process.wait(timeout=120) == 0
    return Path(environment["MODEL"])


def assert_alerts_have_their_series(prometheus, group):
    """`promtool test rules` would fire on a name that nothing exports."""
    (rules,) = (g["rules"] for g in prometheus.get("rules")["groups"] if g["name"] == group)
    for rule in rules:
        names = set(re.findall(r"(?:ray_|seesay_train_)\w+", rule["query"]))
        assert names and names <= set(prometheus.get("label/__name__/values"))


def records(model):
    return [json.loads(line) for line in (model.parent / "metrics.jsonl").read_text().splitlines()]


def test_the_entrypoint_trains_and_the_dashboard_wants_the_token(model, ports):
    assert [record["step"] for record in records(model)][:4] == [1, 2, 3, 4]
    (scrape,) = yaml.safe_load((model.parent / "prometheus.yml").read_text())["scrape_configs"]
    assert scrape["static_configs"] == [{"targets": [f"127.0.0.1:{ports.training}"]}]
    assert http_client(ports.dashboard).get("/api/jobs/").status_code == 401


def test_the_training_panels_follow_a_run_and_the_hook_saves_it(
    program, cpu, submit, model, prometheus, ports
):
    def filled():
        panels = {title: lines for (title, _), lines in prometheus.dashboard(TRAINING).items()}
        assert {title for title, lines in panels.items() if not lines} == {"MFU"}
        assert 4e-5 < panels["Progress"][run] < 0.1  # this run, and not the one before
        return panels

    run, ended = (str(model.parent),), submit(steps=100_000)
    panels = eventually(filled)
    program("fuser")
    hook = cpu.container("train-head")["lifecycle"]["preStop"]["exec"]["command"]
    own_port = str(cpu.ports("train-head")["training"])
    subprocess.run([word.replace(own_port, str(ports.training)) for word in hook], check=True)

    step = records(model)[-1]["step"]
    assert (model.parent / f"checkpoints/step-{step:09}/config.json").exists()
    status, log = ended()
    assert status == "FAILED" and "SIGTERM" in log  # so KubeRay tries again
    assert panels["Loss"][run] in [record["loss"] for record in records(model)]
    assert panels["Restarts"] == {run: 0}
    assert 0 <= panels["Checkpoint age"][run] < 3600
    assert not prometheus.alerts() - {"SeesayNoReplica"}
    assert_alerts_have_their_series(prometheus, "seesay-train")


def test_the_mfu_panel_shows_what_a_gpu_worker_would_report(prometheus, ports):
    job = read_job(CHECKOUT / "jobs/train.yaml")
    monitor = Monitor(replace(job, output="s3://gpu/run", metrics_port=ports.gpu), step=0)
    monitor.show({"mfu_ratio": 0.375})

    def shown():
        assert prometheus.dashboard(TRAINING)["MFU", "{{run}}"] == {("s3://gpu/run",): 0.375}

    with monitor.serving():
        eventually(shown)


def test_the_serve_config_deploys_answers_and_is_counted(cpu, dashboard, model, prometheus, ports):
    def alerting(*names):
        assert prometheus.alerts() == set(names)

    def deployed():
        application = dashboard.get("/api/serve/applications/").json()["applications"]["seesay"]
        assert application["status"] in ("RUNNING", "DEPLOY_FAILED")
        return application

    eventually(lambda: alerting("SeesayNoReplica"))
    on_loopback = {"http_options": {"host": "127.0.0.1", "port": ports.serve}}
    dashboard.put(
        "/api/serve/applications/", json=cpu.serve_config | on_loopback
    ).raise_for_status()
    application = eventually(deployed)
    assert application["status"] == "RUNNING", application
    scaling = application["deployments"]["Replica"]["deployment_config"]["autoscaling_config"]
    assert (scaling["min_replicas"], scaling["max_replicas"]) == (2, 8)
    stranger, user = http_client(ports.serve), http_client(ports.serve, SECRET["api_key"])
    probe = cpu.container("serve-worker")["readinessProbe"]["httpGet"]["path"]
    assert stranger.get(probe).status_code == 200

    picture = next((model.parent / "data/test/images").iterdir())
    body = {"image": base64.b64encode(picture.read_bytes()).decode(), "question": QUESTION}
    scores = seesay.load(model).rank(picture, QUESTION, OPTIONS)
    load = [
        *[(user, "answer", body, 200)] * 24,
        *[(user, "rank", body | {"options": OPTIONS}, 200)] * 6,
        *[(user, "answer", {}, 422)] * 2,
        *[(stranger, "answer", body, 401)] * 3,
    ]

    def send(client, route, body, status):
        reply = client.post(f"/v1/{route}", json=body)
        assert reply.status_code == status, reply.text
        if route == "rank":
            assert reply.json()["scores"] == pytest.approx(scores, rel=0.02)  # it may be bf16
        elif status == 200:
            assert reply.json()["tokens"] > 0

    def counted(waves):
        by_replicas = prometheus.query("sum by (endpoint, outcome) (ray_seesay_requests_total) > 0")
        assert by_replicas == {
            ("answer", "ok"): 24 * waves,
            ("rank", "ok"): 6 * waves,
            ("answer", "invalid"): 2 * waves,
            ("answer", "unauthorized"): 3 * waves,
        }
        assert prometheus.query(f"sum by (status_code) ({by_proxies})") == {
            ("200",): 30 * waves,
            ("401",): 3 * waves,
            ("422",): 2 * waves,
        }

    def filled():
        panels = prometheus.dashboard(SERVING)
        assert not [query for query, lines in panels.items() if not lines]
        assert panels["Replicas", "ready"] == {(): 2}
        return panels

    by_proxies = 'ray_serve_num_http_requests_total{application="seesay"}'
    for waves in (1, 2):  # a rate needs two
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda request: send(*request), load))
        eventually(lambda waves=waves: counted(waves), timeout_s=120)
    assert len(prometheus.query("sum by (replica) (ray_seesay_requests_total) > 0")) == 2
    panels = eventually(filled, timeout_s=120)
    assert panels["Errors", "failed"] == panels["Errors", "turned away"] == {(): 0}
    assert 0.5 < panels["Cache hits", "hits"][()] <= 1
    eventually(alerting)
    assert_alerts_have_their_series(prometheus, "seesay-serve")
