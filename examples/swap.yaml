# Two notebooks of 5Gi each on one 6Gi card. The chart needs swap.ratio and swap.hostMemory, such as 2 and 8Gi.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: notebook
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.aliquot.dev}
      config:
        - opaque:
            driver: gpu.aliquot.dev
            parameters: {apiVersion: aliquot.dev/v1, kind: GpuShare, memory: 5Gi, swap: true}
---
apiVersion: v1
kind: Pod
metadata:
  name: notebook-a
spec:
  containers:
    - name: main
      image: aliquot.local/workload:sim
      command: [workload, fill, hold]
      resources:
        claims:
          - name: gpu
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: notebook
---
apiVersion: v1
kind: Pod
metadata:
  name: notebook-b
spec:
  containers:
    - name: main
      image: aliquot.local/workload:sim
      command: [workload, fill, hold]
      resources:
        claims:
          - name: gpu
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: notebook
