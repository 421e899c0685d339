# The form for allocator: scheduler. It needs the feature gate DRAConsumableCapacity:
# without it, the API server drops the amounts, and the claim takes a whole GPU.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: by-capacity}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.aliquot.dev
            capacity:
              requests: {memory: 1Gi, cores: 30}
---
apiVersion: v1
kind: Pod
metadata: {name: by-capacity}
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: by-capacity}
  containers:
    - name: main
      image: aliquot.local/workload:sim
      command: [workload, report, hold]
      resources:
        claims: [{name: gpu}]
