# The device plugin's configuration: the resource rdma/hca, which gives a pod all of a node's Mellanox devices.
# Leave this out if the cluster has the ConfigMap of k8s-rdma-shared-dev-plugin, which has the same name.
apiVersion: v1
kind: ConfigMap
metadata:
  name: rdma-devices
  namespace: kube-system
data:
  config.json: |
    {
      "configList": [
        {
          "resourceName": "hca",
          "rdmaHcaMax": 63,
          "selectors": {"vendors": ["15b3"]},
          "policy": {"limits": {"pinned_bytes": "16GiB"}}
        }
      ]
    }
