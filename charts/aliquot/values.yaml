image:
  # Required: where you pushed the image built from the Dockerfile.
  repository: ""
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Who allocates GPUs: Aliquot's "controller", or kube-"scheduler" with the DRAConsumableCapacity gate.
allocator: controller
# For claims that name none: "binpack" or "spread".
placement: binpack

# DeviceClasses beside gpu.aliquot.dev, by name. Each may have CEL selectors and GpuShare defaults.
deviceClasses: {}
#  small:
#    defaults: {memory: 4Gi}
#  a100-only:
#    selectors:
#      - device.attributes["gpu.aliquot.dev"].productName.contains("A100")

# The NVIDIA driver's root on the nodes. If empty, the plugin looks in the GPU Operator's, GKE's and "/".
driverRoot: ""
kubeletDir: /var/lib/kubelet

# Environment variables for both daemons, such as OTEL_EXPORTER_OTLP_ENDPOINT.
env: {}

controller:
  replicas: 2
  priorityClassName: system-cluster-critical
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}

plugin:
  priorityClassName: system-node-critical
  nodeSelector: {}
  # It must run wherever GPU pods do.
  tolerations:
    - operator: Exists
  resources:
    requests: {cpu: 50m, memory: 150Mi}
