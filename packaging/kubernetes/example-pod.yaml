# A pod that asks for rdma/hca and prints its RDMA devices. It needs neither root nor any capability.
apiVersion: v1
kind: Pod
metadata:
  name: rdma-example
spec:
  restartPolicy: Never
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    # Strict isolation needs a seccomp profile. The plugin puts this one on each node, and the chart's webhook would add
    # it if it were left out.
    seccompProfile:
      type: Localhost
      localhostProfile: rdmaproxy/default.json
  containers:
    - name: devinfo
      # Any image that has rdma-core's programs (ibverbs-utils and ibverbs-providers in Debian).
      image: rdma-tools:1
      command: [ibv_devinfo]
      resources:
        limits:
          rdma/hca: 1
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
