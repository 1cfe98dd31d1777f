# Apply one of ../overlays, which say how large the workers are.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: seesay

images:
  - name: seesay
    newName: registry.example.com/seesay  # yours
    newTag: 0.4.0

configMapGenerator:
  - name: settings
    literals:
      - output=/data/run  # where training writes
      - model=/data/run/model  # what is served
      - workers=1  # that train
      - replica_gpus=0
    options:
      annotations: {config.kubernetes.io/local-config: "true"}
  - name: seesay-dashboards
    files: [dashboards/serving.json, dashboards/training.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}

resources:
  - namespace.yaml
  - network.yaml
  - volume.yaml
  - train.yaml
  - serve.yaml
  - monitors.yaml
  - alerts.yaml

components: [../settings]

# kube-prometheus-stack reads only the monitors and rules that name its Helm release.
labels:
  - pairs: {release: kube-prometheus-stack}
