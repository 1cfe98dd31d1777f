# Writes each setting between its pair of double quotes, in the entrypoint or in serveConfigV2.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

replacements:
  - source: {kind: ConfigMap, name: settings, fieldPath: data.output}
    targets:
      - {select: {kind: RayJob}, fieldPaths: [spec.entrypoint], options: {delimiter: '"', index: 1}}
  - source: {kind: ConfigMap, name: settings, fieldPath: data.workers}
    targets:
      - {select: {kind: RayJob}, fieldPaths: [spec.entrypoint], options: {delimiter: '"', index: 3}}
  - source: {kind: ConfigMap, name: settings, fieldPath: data.model}
    targets:
      - {select: {kind: RayService}, fieldPaths: [spec.serveConfigV2], options: {delimiter: '"', index: 1}}
      - select: {kind: RayService}
        fieldPaths: [spec.rayClusterConfig.headGroupSpec.template.spec.initContainers.0.env.0.value]
  - source: {kind: ConfigMap, name: settings, fieldPath: data.replica_gpus}
    targets:
      - {select: {kind: RayService}, fieldPaths: [spec.serveConfigV2], options: {delimiter: '"', index: 3}}
