{{- /* The admission webhook, which gives rdmaproxy's seccomp profile to containers that ask for RDMA and name none. */ -}}
{{- if .Values.webhook.enabled }}
{{- $name := include "rdmaproxy.webhook" . }}
{{- $isDra := eq .Values.driver "dra" }}
{{- /* An upgrade keeps the certificate, so that the API server and the running webhook never disagree. */ -}}
{{- $tls := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $tls }}
{{- $host := printf "%s.%s.svc" $name .Release.Namespace }}
{{- $made := genSelfSignedCertWithKey $name nil (list $host) 36500 (genPrivateKey "ecdsa") }}
{{- $tls = dict "tls.crt" (b64enc $made.Cert) "tls.key" (b64enc $made.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "rdmaproxy.labels" . | nindent 4 }}
type: kubernetes.io/tls
data:
  {{- toYaml $tls | nindent 2 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "rdmaproxy.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "rdmaproxy.webhookSelector" . | nindent 4 }}
  ports:
    - {port: 443, targetPort: https}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "rdmaproxy.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.webhook.replicas }}
  selector:
    matchLabels:
      {{- include "rdmaproxy.webhookSelector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "rdmaproxy.webhookSelector" . | nindent 8 }}
    spec:
      {{- if $isDra }}
      serviceAccountName: {{ $name | quote }}
      {{- else }}
      automountServiceAccountToken: false
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      nodeSelector: {{ toJson .Values.webhook.nodeSelector }}
      tolerations: {{ toJson .Values.webhook.tolerations }}
      containers:
        - name: webhook
          {{- include "rdmaproxy.image" . | nindent 10 }}
          args:
            - admission-webhook
            - --address=$(POD_IP)
            - --tls-dir=/tls
            - {{ $isDra | ternary "--dra" "--config=/config/config.json" }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: https, containerPort: 8443}
          startupProbe:
            tcpSocket: {port: https}
            periodSeconds: 2
            failureThreshold: 150
          resources:
            {{- toYaml .Values.webhook.resources | nindent 12 }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            runAsGroup: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- if not $isDra }}
            - {name: config, mountPath: /config, readOnly: true}
            {{- end }}
      volumes:
        - name: tls
          secret: {secretName: {{ $name | quote }}}
        {{- if not $isDra }}
        - name: config
          configMap: {name: {{ include "rdmaproxy.configMap" . }}}
        {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ $name | quote }}
  labels:
    {{- include "rdmaproxy.labels" . | nindent 4 }}
webhooks:
  - name: seccomp.rdmaproxy.io
    admissionReviewVersions: [v1]
    sideEffects: None
    # Another webhook may add a container, or a resource to one.
    reinvocationPolicy: IfNeeded
    failurePolicy: {{ .Values.webhook.failurePolicy }}
    timeoutSeconds: {{ .Values.webhook.timeoutSeconds }}
    clientConfig:
      service: {name: {{ $name | quote }}, namespace: {{ .Release.Namespace | quote }}}
      caBundle: {{ get $tls "tls.crt" }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
    # Other pods never reach the webhook, and so do not depend on it.
    matchConditions:
      - name: has-no-profile-or-is-debugged
        expression: request.operation == "UPDATE" || !object.spec.?securityContext.?seccompProfile.hasValue()
      # A change to the mirror of a static pod would have no effect.
      - name: is-no-mirror
        expression: '!object.metadata.?annotations[?"kubernetes.io/config.mirror"].hasValue()'
      - name: asks-for-a-device
        {{- if $isDra }}
        expression: has(object.spec.resourceClaims)
        {{- else }}
        expression: >-
          (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(container,
          container.?resources.?limits.orValue({}).exists(name, name.contains("/")))
        {{- end }}
{{- end }}
