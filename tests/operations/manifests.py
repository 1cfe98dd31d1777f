"""What `kubectl apply -k` would send."""

import subprocess
from pathlib import Path

import yaml

CHECKOUT = Path(__file__).parents[2]
K8S = CHECKOUT / "k8s"
OVERLAYS = sorted(path.name for path in (K8S / "overlays").iterdir())


class Manifests:
    def __init__(self, kubectl, folder):
        self.text = subprocess.check_output([kubectl, "kustomize", folder], text=True)
        self.objects = list(yaml.load_all(self.text, yaml.CSafeLoader))
        (self.job,), (self.service,) = self.specs("RayJob"), self.specs("RayService")
        self.clusters = {
            "train": self.job["rayClusterSpec"],
            "serve": self.service["rayClusterConfig"],
        }
        self.pods = {"train-submitter": self.job["submitterPodTemplate"]}
        for name, cluster in self.clusters.items():
            (workers,) = cluster["workerGroupSpecs"]
            self.pods[f"{name}-head"] = cluster["headGroupSpec"]["template"]
            self.pods[f"{name}-worker"] = workers["template"]
        self.serve_config = yaml.safe_load(self.service["serveConfigV2"])

    def specs(self, kind):
        return [found["spec"] for found in self.objects if found["kind"] == kind]

    def container(self, pod):
        return self.pods[pod]["spec"]["containers"][0]

    def ports(self, pod):
        return {p["name"]: p["containerPort"] for p in self.container(pod).get("ports", [])}

    def environment(self, pod):
        variables = self.container(pod).get("env", [])
        return {v["name"]: v.get("value", v.get("valueFrom")) for v in variables}


def containers(pod):
    return pod["spec"].get("initContainers", []) + pod["spec"]["containers"]


def selects(selector, labels):
    assert set(selector) <= {"matchLabels"}
    return selector.get("matchLabels", {}).items() <= labels.items()
