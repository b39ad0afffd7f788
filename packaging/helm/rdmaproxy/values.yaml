# The defaults of the rdmaproxy chart. docs/kubernetes.md describes the plugin and its configuration.

image:
  # The plugin's image. Build packaging/Containerfile, and push it to where the nodes can pull it.
  repository: rdmaproxy
  # The image's tag. If it is empty, the chart's appVersion is used.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The name of a ConfigMap with the key config.json, such as rdma-devices of k8s-rdma-shared-dev-plugin. If it is set,
# `config` is not used.
existingConfigMap: ""
# The plugin's config.json, written as YAML. A change takes effect without a restart. PCI ids must be quoted.
config:
  configList:
    - resourceName: hca
      rdmaHcaMax: 63
      selectors:
        vendors: ["15b3"]
      policy:
        limits:
          pinned_bytes: 16GiB

# Where the plugin installs its program on each node. The directory must be writable, and not mounted noexec.
installDir: /opt/rdmaproxy/bin
# The kubelet's --root-dir on the nodes.
kubeletDir: /var/lib/kubelet
# Whether containers also get a CDI device. Turn it off for a runtime that has CDI but does not read /var/run/cdi.
cdi: true

# A RuntimeClass for pods that are to run under the runtime wrapper. The nodes' runtime must have the handler.
runtimeClass:
  create: false
  name: rdmaproxy
  handler: rdmaproxy

# These are copied into the plugin's pod.
priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
affinity: {}
podAnnotations: {}
# The CPU and memory of the plugin alone. The workers that serve pods leave its cgroup, and are not counted.
resources:
  requests:
    cpu: 20m
    memory: 32Mi
  limits:
    memory: 256Mi
