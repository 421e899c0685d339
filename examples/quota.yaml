# The namespace's claims may hold 3Gi and 50 cores in all.
apiVersion: v1
kind: ResourceQuota
metadata: {name: gpus}
spec:
  hard:
    gpu.aliquot.dev/memory: 3Gi
    gpu.aliquot.dev/cores: "50"
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: within}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.aliquot.dev}
      config:
        - opaque:
            driver: gpu.aliquot.dev
            parameters: {apiVersion: aliquot.dev/v1, kind: GpuShare, memory: 2Gi, cores: 20}
---
apiVersion: v1
kind: Pod
metadata: {name: within}
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: within}
  containers:
    - name: main
      image: aliquot.local/workload:sim
      command: [workload, report, hold]
      resources:
        claims: [{name: gpu}]
