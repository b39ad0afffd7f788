{{- if eq .Values.driver "dra" }}
{{- range $name, $class := .Values.dra.deviceClasses }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $name | quote }}
  labels:
    {{- include "rdmaproxy.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == "rdmaproxy.io" && device.attributes["rdmaproxy.io"].healthy
    {{- with $class.selector }}
    - cel:
        expression: {{ . | quote }}
    {{- end }}
  {{- if hasKey $class "policy" }}
  config:
    - opaque:
        driver: rdmaproxy.io
        parameters:
          policy: {{ toJson $class.policy }}
  {{- end }}
{{- end }}
{{- end }}
