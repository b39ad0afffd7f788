image:
  # Build packaging/Containerfile, and push it to where the nodes can pull it.
  repository: rdmaproxy
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# A ConfigMap that has config.json, such as rdma-devices of k8s-rdma-shared-dev-plugin. It replaces `config`.
existingConfigMap: ""
# config.json, in YAML. A change takes effect without a restart. PCI ids need their quotes.
config:
  configList:
    - resourceName: hca
      rdmaHcaMax: 63
      selectors:
        vendors: ["15b3"]
      policy:
        limits:
          pinned_bytes: 16GiB

# Directories of the nodes. The first must be writable, and allow programs to run.
installDir: /opt/rdmaproxy/bin
kubeletDir: /var/lib/kubelet
podLogsDir: /var/log/pods
# Turn it off for a runtime that has CDI but does not read /var/run/cdi.
cdi: true

# For pods that are to run under the runtime wrapper. The nodes' runtime must have the handler.
runtimeClass:
  create: false
  name: rdmaproxy
  handler: rdmaproxy

priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
affinity: {}
podAnnotations: {}
# Of the plugin alone: workers leave its cgroup.
resources:
  requests:
    cpu: 20m
    memory: 32Mi
  limits:
    memory: 256Mi
