# An A100 if one has room, or else any card from Turing on.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: choosy}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          firstAvailable:
            - name: a100
              deviceClassName: gpu.aliquot.dev
              selectors:
                - cel:
                    expression: device.attributes["gpu.aliquot.dev"].productName.contains("A100")
            - name: recent
              deviceClassName: gpu.aliquot.dev
              selectors:
                - cel:
                    expression: >-
                      !device.attributes["gpu.aliquot.dev"].cudaComputeCapability.isLessThan(semver("7.5.0"))
      config:
        - opaque:
            driver: gpu.aliquot.dev
            parameters: {apiVersion: aliquot.dev/v1, kind: GpuShare, memory: 2Gi}
---
apiVersion: v1
kind: Pod
metadata: {name: choosy}
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: choosy}
  containers:
    - name: main
      image: aliquot.local/workload:sim
      command: [workload, report, hold]
      resources:
        claims: [{name: gpu}]
