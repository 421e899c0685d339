# Two pods share one card, and each sees only its own amount.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: small}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.aliquot.dev}
      config:
        - opaque:
            driver: gpu.aliquot.dev
            parameters: {apiVersion: aliquot.dev/v1, kind: GpuShare, memory: 1024Mi}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: large}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.aliquot.dev}
      config:
        - opaque:
            driver: gpu.aliquot.dev
            parameters: {apiVersion: aliquot.dev/v1, kind: GpuShare, memory: 2048Mi}
---
apiVersion: v1
kind: Pod
metadata: {name: small}
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: small}
  containers:
    - name: main
      image: aliquot.local/workload:sim
      command: [workload, report, hold]
      resources:
        claims: [{name: gpu}]
---
apiVersion: v1
kind: Pod
metadata: {name: large}
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: large}
  containers:
    - name: main
      image: aliquot.local/workload:sim
      command: [workload, report, hold]
      resources:
        claims: [{name: gpu}]
