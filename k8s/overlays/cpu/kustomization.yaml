# Trains on one worker, and serves, without a GPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]

# Requests default to the limits, and KubeRay makes /dev/shm as large as the memory limit.
patches:
  - target: {kind: RayJob}
    patch: |
      - op: add
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/resources
        value: {limits: {cpu: 8, memory: 16Gi}}
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
        value: {limits: {cpu: 4, memory: 8Gi}}
