# A RuntimeClass for pods that are to run under the runtime wrapper. The device plugin does not need it.
# The nodes' runtime must have this handler: see docs/kubernetes.md.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: rdmaproxy
handler: rdmaproxy
