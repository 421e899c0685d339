# Pods that name one ResourceClaim draw on one budget.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: team}
spec:
  devices:
    requests:
      - name: gpu
        exactly: {deviceClassName: gpu.aliquot.dev}
    config:
      - opaque:
          driver: gpu.aliquot.dev
          parameters: {apiVersion: aliquot.dev/v1, kind: GpuShare, memory: 25%}
---
apiVersion: v1
kind: Pod
metadata: {name: one}
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: gpu, resourceClaimName: team}
  containers:
    - name: main
      image: aliquot.local/workload:sim
      command: [workload, report, hold]
      resources:
        claims: [{name: gpu}]
---
apiVersion: v1
kind: Pod
metadata: {name: other}
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: gpu, resourceClaimName: team}
  containers:
    - name: main
      image: aliquot.local/workload:sim
      command: [workload, report, hold]
      resources:
        claims: [{name: gpu}]
