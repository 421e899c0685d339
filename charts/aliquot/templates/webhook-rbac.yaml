{{- if (.Values.compat).enabled }}
{{ include "aliquot.account" (dict "root" . "component" "webhook") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: aliquot-webhook
  labels: {{- include "aliquot.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods, resourcequotas]
    verbs: [list]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaimtemplates]
    verbs: [list, create, patch, delete]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [aliquot-compat]
    verbs: [get, update]
---
# RBAC can't narrow a right to a field or to a prefix of names, so this does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: aliquot-webhook
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [resourceclaimtemplates]}
      - {apiGroups: [admissionregistration.k8s.io], apiVersions: [v1], operations: [UPDATE], resources: [mutatingwebhookconfigurations]}
  matchConditions:
    - name: by-the-webhook
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:aliquot-webhook"
  variables:
    - name: reaches
      expression: >-
        [dyn(object), dyn(oldObject)].map(one, one.webhooks.map(w, [dyn(w.rules), dyn(w.namespaceSelector),
        dyn(w.objectSelector), dyn(w.?matchConditions.orValue([])), dyn(w.clientConfig.?service.orValue({}))]))
  validations:
    - expression: >-
        request.resource.resource == "resourceclaimtemplates" ?
        request.name.startsWith("aliquot-compat-") : variables.reaches[0] == variables.reaches[1]
      message: Aliquot's webhook may write only its own templates, and may not change which requests reach it.
---
{{ include "aliquot.policyBinding" (dict "root" . "name" "aliquot-webhook") }}
{{- end }}
