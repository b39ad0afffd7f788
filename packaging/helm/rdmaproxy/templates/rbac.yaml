{{- /* What the DRA driver and its webhook may do. The device plugin and its webhook do not use the API server. */ -}}
{{- define "rdmaproxy.driverRules" }}
# To publish the node's devices. The policy below narrows this to the driver's own slices on its own node.
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
# To have the slices deleted with their node.
- {apiGroups: [""], resources: [nodes], verbs: [get]}
# To read what a claim was allocated.
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
# To show in `rdmaproxy status` that a class's policy has changed.
- {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [list, watch]}
{{- end }}

{{- define "rdmaproxy.webhookRules" }}
# To find out whether a pod's claim is for RDMA devices.
- {apiGroups: [resource.k8s.io], resources: [resourceclaims, resourceclaimtemplates, deviceclasses], verbs: [get]}
{{- end }}

{{- if eq .Values.driver "dra" }}
{{ include "rdmaproxy.account" (dict "root" . "name" .Release.Name "rules" (include "rdmaproxy.driverRules" .)) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "rdmaproxy.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [resourceslices]}
  matchConditions:
    - name: by-the-driver
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ .Release.Name }}"
  variables:
    # A slice's driver and node cannot be changed, so it does not matter which version of it is checked.
    - name: slice
      expression: 'request.operation == "DELETE" ? oldObject.spec : object.spec'
    - name: ownNode
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
  validations:
    - expression: >-
        variables.slice.driver == "rdmaproxy.io" && variables.slice.?nodeName.orValue("") in variables.ownNode &&
        variables.slice.pool.name in variables.ownNode
      message: the driver may change only the ResourceSlices of rdmaproxy.io on the node that its pod runs on
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "rdmaproxy.labels" . | nindent 4 }}
spec:
  policyName: {{ .Release.Name | quote }}
  validationActions: [Deny]
{{- if .Values.webhook.enabled }}
---
{{ include "rdmaproxy.account" (dict "root" . "name" (include "rdmaproxy.webhook" .) "rules" (include "rdmaproxy.webhookRules" .)) }}
{{- end }}
{{- end }}
