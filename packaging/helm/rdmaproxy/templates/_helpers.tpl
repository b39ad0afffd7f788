{{- define "rdmaproxy.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "rdmaproxy.labels" -}}
{{ include "rdmaproxy.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "rdmaproxy.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "rdmaproxy.configMap" -}}
{{ .Values.existingConfigMap | default .Release.Name | quote }}
{{- end }}

{{- /* The name of the webhook's objects. A Service's name is at most 63 characters, and has no dot. */ -}}
{{- define "rdmaproxy.webhook" -}}
{{ .Release.Name | replace "." "-" | trunc 55 }}-webhook
{{- end }}

{{- /* The webhook's pods have another name than the driver's, so that the DaemonSet does not select them. */ -}}
{{- define "rdmaproxy.webhookSelector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}-webhook
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- /* A ServiceAccount called .name, and a ClusterRole with .rules that is bound to it. .root is the chart's context. */ -}}
{{- define "rdmaproxy.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .name | quote }}
  namespace: {{ .root.Release.Namespace | quote }}
  labels:
    {{- include "rdmaproxy.labels" .root | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .name | quote }}
  labels:
    {{- include "rdmaproxy.labels" .root | nindent 4 }}
rules:
  {{- .rules | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ .name | quote }}
  labels:
    {{- include "rdmaproxy.labels" .root | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .name | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ .name | quote }}, namespace: {{ .root.Release.Namespace | quote }}}
{{- end }}
