# Written for HAMi. Apply it through `aliquot convert`, or as it is in a namespace that the webhook serves.
apiVersion: v1
kind: Pod
metadata:
  name: small
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: ubuntu:24.04
      command: [nvidia-smi]
      resources:
        limits:
          nvidia.com/gpu: "1"
          nvidia.com/gpumem: "1024"
---
apiVersion: v1
kind: Pod
metadata:
  name: large
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: ubuntu:24.04
      command: [nvidia-smi]
      resources:
        limits:
          nvidia.com/gpu: "1"
          nvidia.com/gpumem: "2048"
