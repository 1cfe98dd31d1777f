apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: train
  labels: &labels {app.kubernetes.io/component: train}
spec:
  # ../settings fills in the double quotes. With data=null, shards are prepared in OUTPUT/data.
  entrypoint: >-
    seesay train /app/jobs/train.yaml output="OUTPUT" workers="WORKERS" data=null
    metrics_host=0.0.0.0 metrics_port=9400
  backoffLimit: 3  # each try gets a new cluster, and resumes from the last checkpoint
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token, secretName: seesay}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # it runs `seesay train`, and none of the workers
      template:
        metadata: {labels: *labels}
        spec:
          automountServiceAccountToken: false
          terminationGracePeriodSeconds: 300
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 10001
            fsGroup: 10001
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          volumes: &volumes
            - {name: data, persistentVolumeClaim: {claimName: data}}
          containers:
            - name: ray
              image: seesay
              securityContext: &container-security
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts: &mounts
                - {name: data, mountPath: /data}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: training, containerPort: 9400}
              resources:
                limits: {cpu: 2, memory: 8Gi}
              lifecycle:
                # Ray passes no SIGTERM on to a job. So send one to the process that holds the
                # metrics port, and wait while it saves a checkpoint.
                preStop:
                  exec:
                    command:
                      - sh
                      - -c
                      - fuser -k -TERM 9400/tcp; while fuser -s 9400/tcp; do sleep 1; done
    workerGroupSpecs:
      - groupName: workers
        replicas: 1
        minReplicas: 1
        maxReplicas: 64
        template:
          metadata: {labels: *labels}
          spec:
            automountServiceAccountToken: false
            terminationGracePeriodSeconds: 300
            securityContext: *pod-security
            volumes: *volumes
            containers:
              - name: ray
                image: seesay
                securityContext: *container-security
                volumeMounts: *mounts
                env:
                  # SIGTERM marks the node as draining, for this long. The run sees that, and saves.
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "290"}
  # KubeRay's own submitter pod is not a restricted one.
  submitterPodTemplate:
    metadata: {labels: *labels}
    spec:
      automountServiceAccountToken: false
      restartPolicy: Never
      securityContext: *pod-security
      containers:
        - name: submitter
          image: seesay
          securityContext: *container-security
          resources:
            limits: {cpu: 500m, memory: 1Gi}
