{{- /* The driver. packaging/kubernetes/daemonset.yaml explains each setting, and a test keeps the two equal. */ -}}
{{- $isDra := eq .Values.driver "dra" }}
{{- $command := $isDra | ternary "dra-driver" "device-plugin" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "rdmaproxy.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "rdmaproxy.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "rdmaproxy.labels" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      hostPID: true
      hostNetwork: true
      {{- if $isDra }}
      serviceAccountName: {{ .Release.Name | quote }}
      {{- else }}
      automountServiceAccountToken: false
      {{- end }}
      {{- range $key := list "priorityClassName" "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: {{ $command }}
          {{- include "rdmaproxy.image" . | nindent 10 }}
          args:
            - {{ $command }}
            - --config=/config/config.json
            - {{ print "--install-on-host=" .Values.installDir | quote }}
            - {{ print "--kubelet-dir=" .Values.kubeletDir | quote }}
            {{- if not (or $isDra .Values.cdi) }}
            - --no-cdi
            {{- end }}
          {{- if $isDra }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          {{- end }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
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
            name: {{ include "rdmaproxy.configMap" . }}
