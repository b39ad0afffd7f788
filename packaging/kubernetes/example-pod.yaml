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
    # Strict isolation refuses a container that has no seccomp filter. Before Linux 6.10 it needs rdmaproxy's own
    # profile, with the type Localhost: see docs/kubernetes.md.
    seccompProfile:
      type: RuntimeDefault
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
