# Runs the device plugin on every node. It reads the ConfigMap in configmap.yaml. See docs/kubernetes.md.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: rdmaproxy
  namespace: kube-system
  labels:
    app.kubernetes.io/name: rdmaproxy
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: rdmaproxy
  template:
    metadata:
      labels:
        app.kubernetes.io/name: rdmaproxy
    spec:
      # Workers trace processes of other pods, and the plugin finds the node's namespaces through process 1.
      hostPID: true
      # The host's network lets the plugin start before the network plugin is ready. It opens no port.
      hostNetwork: true
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: device-plugin
          image: rdmaproxy:0.2.0
          imagePullPolicy: IfNotPresent
          args:
            - device-plugin
            - --config=/config/config.json
            - --install-on-host=/opt/rdmaproxy/bin
            - --kubelet-dir=/var/lib/kubelet
          # The workers that serve other pods leave this pod's cgroup, and are not counted here.
          resources:
            requests:
              cpu: 20m
              memory: 32Mi
            limits:
              memory: 256Mi
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            # docs/kubernetes.md says what each capability and profile is for.
            capabilities:
              drop: [ALL]
              add: [DAC_OVERRIDE, DAC_READ_SEARCH, KILL, MKNOD, SETGID, SETUID, SYS_ADMIN, SYS_CHROOT, SYS_NICE,
                    SYS_PTRACE, SYS_RESOURCE]
            seccompProfile:
              type: Unconfined
            appArmorProfile:
              type: Unconfined
            seLinuxOptions:
              type: spc_t
          volumeMounts:
            - name: config
              mountPath: /config
              readOnly: true
      volumes:
        - name: config
          configMap:
            name: rdma-devices
