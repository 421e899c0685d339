# For a real cluster: nvidia-smi in a plain image shows 1024 MiB.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: first}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.aliquot.dev}
      config:
        - opaque:
            driver: gpu.aliquot.dev
            parameters: {apiVersion: aliquot.dev/v1, kind: GpuShare, memory: 1Gi}
---
apiVersion: v1
kind: Pod
metadata: {name: first}
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: first}
  containers:
    - name: main
      image: ubuntu:24.04
      command: [nvidia-smi]
      resources:
        claims: [{name: gpu}]
