apiVersion: v2
name: rdmaproxy
description: Gives pods the RDMA devices that they ask for, without the host's driver
type: application
version: 0.2.0
appVersion: 0.2.0
# A container's appArmorProfile needs this version. The DRA driver needs 1.34.
kubeVersion: ">=1.30.0-0"
keywords: [rdma, infiniband, roce, device-plugin, dra]
