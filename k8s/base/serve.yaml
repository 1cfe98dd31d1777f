apiVersion: ray.io/v1
kind: RayService
metadata:
  name: seesay  # KubeRay makes the Service seesay-serve-svc, port 8000
  labels: &labels {app.kubernetes.io/component: serve}
spec:
  # ../settings fills in the double quotes. docs/serving.md lists the other args.
  serveConfigV2: |
    applications:
      - name: seesay
        import_path: seesay_serving.app:build
        args:
          model: "MODEL"
          replicas: 2
          max_replicas: 8
        deployments:
          - name: Replica
            ray_actor_options: {num_cpus: 4, num_gpus: "REPLICA_GPUS"}  # a whole pod
  # A new image or model starts a second cluster, which gets the traffic once it is ready.
  upgradeStrategy: {type: NewCluster}
  excludeHeadPodFromServeSvc: true
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token, secretName: seesay}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      securityContext: &container-security
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # no replica runs here
      template:
        metadata: {labels: *labels}
        spec:
          terminationGracePeriodSeconds: 60
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 10001
            fsGroup: 10001
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          volumes: &volumes
            - {name: data, persistentVolumeClaim: {claimName: data}}
          initContainers:
            # Serve gives up on a model that is not there yet, as on the first apply.
            - name: wait-for-model
              image: seesay
              securityContext: *container-security
              volumeMounts: &mounts
                - {name: data, mountPath: /data}
              env:
                - {name: MODEL, value: MODEL}
              command:
                - sh
                - -c
                - |
                  find='import fsspec, sys; sys.tracebacklimit = 0; fsspec.open(sys.argv[1]).open()'
                  until python -c "$find" "$MODEL/config.json"; do sleep 5; done
              resources:
                limits: {cpu: 500m, memory: 512Mi}
          containers:
            - name: ray
              image: seesay
              securityContext: *container-security
              volumeMounts: *mounts
              env:
                - &api-key
                  name: SEESAY_API_KEY
                  valueFrom: {secretKeyRef: {name: seesay, key: api_key}}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: metrics, containerPort: 8080}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: 2, memory: 6Gi}
    workerGroupSpecs:
      - groupName: workers
        # Ray adds a pod for each replica, so none holds a GPU while the head waits.
        replicas: 0
        minReplicas: 0
        maxReplicas: 10  # two more than max_replicas, to replace pods that drain
        template:
          metadata: {labels: *labels}
          spec:
            automountServiceAccountToken: false
            terminationGracePeriodSeconds: 120
            securityContext: *pod-security
            volumes: *volumes
            topologySpreadConstraints:
              - topologyKey: kubernetes.io/hostname
                maxSkew: 1
                whenUnsatisfiable: ScheduleAnyway
                labelSelector: {matchLabels: *labels}
            containers:
              - name: ray
                image: seesay
                securityContext: *container-security
                volumeMounts: *mounts
                env:
                  - *api-key
                  # After SIGTERM, Ray leaves the node this long to finish its requests.
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110"}
                ports:
                  - {name: metrics, containerPort: 8080}
                  - {name: serve, containerPort: 8000}
                # All three ask Serve's proxy. KubeRay's own liveness probe asks only Ray.
                startupProbe:
                  httpGet: &proxy {path: /-/healthz, port: serve}
                  periodSeconds: 5
                  timeoutSeconds: 5
                  failureThreshold: 180  # 15 minutes to load the model
                readinessProbe:
                  httpGet: *proxy
                  periodSeconds: 5
                  timeoutSeconds: 5
                  failureThreshold: 2
                livenessProbe:
                  httpGet: *proxy
                  periodSeconds: 10
                  timeoutSeconds: 5
                  failureThreshold: 30  # longer than Ray takes to remove an idle pod
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: serve-workers
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: serve, ray.io/node-type: worker}
---
# A Ray cluster ends with its head. docs/operations.md says how to move one.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: serve-head
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: serve, ray.io/node-type: head}
