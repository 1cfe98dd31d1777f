# Trains on two pods, with a worker on each of their GPUs, and gives each replica a GPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]

configMapGenerator:
  - name: settings
    behavior: merge
    literals:
      - workers=2  # the training pods' GPUs, all together
      - replica_gpus=1
components: [../../settings]

# Requests default to the limits, and KubeRay makes /dev/shm as large as the memory limit.
patches:
  - target: {kind: RayJob}
    patch: |
      - op: replace
        path: /spec/rayClusterSpec/workerGroupSpecs/0/replicas
        value: 2
      - op: add
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/resources
        value: {limits: {cpu: 6, memory: 24Gi, nvidia.com/gpu: 1}}  # best, all of a node's GPUs
      - op: add
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/tolerations
        value: [{key: nvidia.com/gpu, operator: Exists}]
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
        value: {limits: {cpu: 4, memory: 12Gi, nvidia.com/gpu: 1}}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/tolerations
        value: [{key: nvidia.com/gpu, operator: Exists}]
