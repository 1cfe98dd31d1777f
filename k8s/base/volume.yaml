# Shards, checkpoints, models and the model hub's cache. Every Ray pod has it at /data.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: data
spec:
  accessModes: [ReadWriteMany]
  # storageClassName: if the default class cannot be shared between nodes
  resources:
    requests: {storage: 100Gi}
