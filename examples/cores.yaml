# One pod is guaranteed 30% of the GPU's time and held to it. The other may also use idle time.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: steady}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.aliquot.dev}
      config:
        - opaque:
            driver: gpu.aliquot.dev
            parameters: {apiVersion: aliquot.dev/v1, kind: GpuShare, memory: 1Gi, cores: 30}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: bursty}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.aliquot.dev}
      config:
        - opaque:
            driver: gpu.aliquot.dev
            parameters: {apiVersion: aliquot.dev/v1, kind: GpuShare, memory: 1Gi, cores: 20, burst: true}
---
apiVersion: v1
kind: Pod
metadata: {name: steady}
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: steady}
  containers:
    - name: main
      image: aliquot.local/workload:sim
      command: [workload, report, work=10, hold]
      resources:
        claims: [{name: gpu}]
---
apiVersion: v1
kind: Pod
metadata: {name: bursty}
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: bursty}
  containers:
    - name: main
      image: aliquot.local/workload:sim
      command: [workload, report, work=10, hold]
      resources:
        claims: [{name: gpu}]
