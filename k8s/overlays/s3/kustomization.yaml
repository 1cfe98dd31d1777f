# Keeps shards, checkpoints and models in a bucket, and needs no shared volume.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../gpu]  # or ../cpu

configMapGenerator:
  - name: settings
    behavior: merge
    literals:
      - output=s3://your-bucket/run
      - model=s3://your-bucket/run/model
components: [../../settings]

# Each pod gets the credentials, and a folder of its own for the model hub's cache.
patches:
  - patch: |
      {$patch: delete, apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data, namespace: seesay}}
  - target: {kind: RayJob}
    patch: |
      - op: replace
        path: /spec/rayClusterSpec/headGroupSpec/template/spec/volumes
        value: &cache [{name: data, emptyDir: {}}]
      - op: replace
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/volumes
        value: *cache
      - op: add
        path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/envFrom
        value: &credentials [{secretRef: {name: seesay-s3}}]
      - op: add
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/envFrom
        value: *credentials
  - target: {kind: RayService}
    patch: |
      - op: replace
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/volumes
        value: &cache [{name: data, emptyDir: {}}]
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes
        value: *cache
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/initContainers/0/envFrom
        value: &credentials [{secretRef: {name: seesay-s3}}]
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/envFrom
        value: *credentials
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/envFrom
        value: *credentials
