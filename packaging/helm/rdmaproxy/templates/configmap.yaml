{{- if not .Values.existingConfigMap }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "rdmaproxy.labels" . | nindent 4 }}
data:
  config.json: |
    {{- eq .Values.driver "dra" | ternary .Values.dra.config .Values.config | toPrettyJson | nindent 4 }}
{{- end }}
