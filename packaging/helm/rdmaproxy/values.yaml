# The defaults of the rdmaproxy chart. docs/kubernetes.md describes the device plugin, and docs/dra.md the DRA driver.

# How pods ask for devices: device-plugin (extended resources, such as rdma/hca) or dra (ResourceClaims).
driver: device-plugin

image:
  # The image of the driver and the webhook. Build packaging/Containerfile, and push it to where the nodes can pull it.
  repository: rdmaproxy
  # The image's tag. If it is empty, the chart's appVersion is used.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The name of a ConfigMap with the key config.json, such as rdma-devices of k8s-rdma-shared-dev-plugin. If it is set,
# `config` and `dra.config` are not used.
existingConfigMap: ""
# The device plugin's config.json, written as YAML. A change takes effect without a restart. PCI ids must be quoted.
config:
  configList:
    - resourceName: hca
      rdmaHcaMax: 63
      selectors:
        vendors: ["15b3"]
      policy:
        limits:
          pinned_bytes: 16GiB

dra:
  # The DRA driver's config.json, written as YAML. A change takes effect without a restart.
  config:
    slots: 32
  # The DeviceClasses, by name. Each has the healthy devices that its `selector`, a CEL expression, accepts. One without
  # `policy` has each node's policy file.
  deviceClasses:
    rdma:
      policy:
        limits:
          pinned_bytes: 16GiB

# The admission webhook, which gives a seccomp profile to containers that ask for RDMA devices and name none.
webhook:
  enabled: true
  replicas: 1
  # What happens to such a pod while the webhook does not answer. With Ignore it is created unchanged, and its node
  # refuses it. With Fail it is not created, and nor is any other pod that asks for a device and names no profile.
  failurePolicy: Ignore
  timeoutSeconds: 10
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []
  resources:
    requests:
      cpu: 10m
      memory: 16Mi
    limits:
      memory: 256Mi

# Where the driver installs its program on each node. The directory must be writable, and not mounted noexec.
installDir: /opt/rdmaproxy/bin
# The kubelet's --root-dir on the nodes.
kubeletDir: /var/lib/kubelet
# Whether the device plugin also gives containers a CDI device. Turn it off for a runtime that has CDI but does not read
# /var/run/cdi.
cdi: true

# A RuntimeClass for pods that are to run under the runtime wrapper, as gVisor's must.
# The nodes' runtime must have the handler.
runtimeClass:
  create: false
  name: rdmaproxy
  handler: rdmaproxy

# These are copied into the driver's pod.
priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
affinity: {}
podAnnotations: {}
# The CPU and memory of the driver alone. The workers that serve pods leave its cgroup, and are not counted.
resources:
  requests:
    cpu: 20m
    memory: 32Mi
  limits:
    memory: 256Mi
