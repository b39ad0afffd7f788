# A pod that claims one RDMA device from the DRA driver, lowers its limits, and prints it. See docs/dra.md.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: rdma-example
spec:
  spec:
    devices:
      requests:
        - name: nic
          exactly:
            deviceClassName: rdma
      config:
        - opaque:
            driver: rdmaproxy.io
            parameters:
              policy:
                limits: {pinned_bytes: 2GiB, qps: 256}
---
apiVersion: v1
kind: Pod
metadata:
  name: rdma-example
spec:
  restartPolicy: Never
  resourceClaims:
    - name: rdma
      resourceClaimTemplateName: rdma-example
  containers:
    - name: devinfo
      # Any image that has rdma-core's programs (ibverbs-utils and ibverbs-providers in Debian).
      image: rdma-tools:1
      command: [ibv_devinfo]
      resources:
        claims:
          - name: rdma
