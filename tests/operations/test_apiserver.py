"""The overlays against a real kube-apiserver, with KubeRay's and prometheus-operator's CRDs."""

import copy
import gzip
import json
import secrets
import subprocess

import pytest

from tests.operations.manifests import K8S
from tests.operations.programs import eventually, running
from tests.processes import free_ports

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def kubectl(program, shared_data, tmp_path_factory):
    """Runs kubectl against a new API server, and gives its output and its warnings."""
    folder, token = tmp_path_factory.mktemp("apiserver"), secrets.token_hex()
    store, peer, port = free_ports(3)
    store, peer = f"http://127.0.0.1:{store}", f"http://127.0.0.1:{peer}"
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    (folder / "kubeconfig").touch()
    subprocess.run([program("openssl"), "genrsa", "-out", folder / "key"], check=True)
    etcd = [
        program("etcd"),
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peer}",
    ]
    server = [
        program("kube-apiserver"),
        f"--etcd-servers={store}",
        f"--secure-port={port}",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder}/tokens",
        f"--service-account-key-file={folder}/key",
        f"--service-account-signing-key-file={folder}/key",
        "--service-account-issuer=tests",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--disable-admission-plugins=ServiceAccount",  # no controller makes the default one
    ]
    client = [
        program("kubectl"),
        f"--server=https://127.0.0.1:{port}",
        f"--certificate-authority={folder}/apiserver.crt",
        f"--token={token}",
        f"--kubeconfig={folder}/kubeconfig",
        f"--cache-dir={folder}/cache",
    ]

    def run(*words, text=None):
        done = subprocess.run([*client, *words], input=text, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    with running(etcd, folder / "etcd.log"), running(server, folder / "server.log"):
        eventually(lambda: run("get", "--raw=/readyz"))
        for crd in (shared_data / "kuberay").glob("*.yaml.gz"):
            run("create", "--filename=-", text=gzip.decompress(crd.read_bytes()).decode())
        eventually(lambda: run("wait", "--for=condition=Established", "crd", "--all"))
        run("apply", "--filename", K8S / "base/namespace.yaml")
        yield run


def create_pod(kubectl, name, template):
    metadata = template["metadata"] | {"name": name, "namespace": "seesay"}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
    return kubectl("create", "--dry-run=server", "--filename=-", text=json.dumps(pod))


def test_an_overlay_is_accepted_under_strict_validation(kubectl, overlay, manifests):
    lines = kubectl("apply", "--validate=strict", "--kustomize", overlay).splitlines()
    assert len(lines) == len(manifests.objects)
    assert all(line.endswith((" created", " configured", " unchanged")) for line in lines)


def test_a_selector_leaves_out_the_job_alone(kubectl):
    apply = ["apply", "--dry-run=server", "--output=name", "--kustomize", K8S / "overlays/cpu"]
    rest = kubectl(*apply, "--selector=app.kubernetes.io/component!=train").split()
    assert set(kubectl(*apply).split()) - set(rest) == {"rayjob.ray.io/train"}


def test_its_pods_are_restricted_ones_with_what_kuberay_adds(kubectl, manifests):
    pods = copy.deepcopy(manifests.pods)
    for name in ("train-worker", "serve-worker"):
        ray = manifests.container(name)
        inherited = {key: ray[key] for key in ("image", "securityContext", "env", "volumeMounts")}
        pods[name]["spec"]["initContainers"] = [{"name": "wait-gcs-ready", **inherited}]
    autoscaler = {
        "name": "autoscaler",
        "image": manifests.container("serve-head")["image"],
        "securityContext": manifests.clusters["serve"]["autoscalerOptions"]["securityContext"],
    }
    pods["serve-head"]["spec"]["containers"].append(autoscaler)
    for name, pod in pods.items():
        assert create_pod(kubectl, name, pod) == f"pod/{name} created (server dry run)\n"


def test_the_server_refuses_a_misspelt_field_and_a_pod_that_is_not_restricted(kubectl, render):
    manifests = render(K8S / "overlays/cpu")
    misspelt = manifests.text.replace("terminationGracePeriodSeconds", "terminationGraceSeconds")
    with pytest.raises(AssertionError, match=r"unknown field .*terminationGraceSeconds"):
        kubectl("apply", "--validate=strict", "--dry-run=server", "--filename=-", text=misspelt)
    pod = copy.deepcopy(manifests.pods["train-submitter"])
    del pod["spec"]["containers"][0]["securityContext"]
    with pytest.raises(AssertionError, match='violates PodSecurity "restricted'):
        create_pod(kubectl, "plain", pod)
