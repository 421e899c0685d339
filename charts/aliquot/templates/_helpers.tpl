{{/* Names are fixed, since a cluster can have only one driver named gpu.aliquot.dev. */}}

{{- define "aliquot.selector" -}}
app.kubernetes.io/name: aliquot
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- define "aliquot.labels" -}}
app.kubernetes.io/instance: {{ .Release.Name }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/part-of: aliquot
{{- end }}

{{/* Takes the root, the component's name, and its values unless they stand under that name. */}}
{{- define "aliquot.pod" -}}
{{- $values := .values | default (get .root.Values .component) -}}
serviceAccountName: aliquot-{{ .component }}
priorityClassName: {{ $values.priorityClassName | quote }}
imagePullSecrets: {{ toJson .root.Values.imagePullSecrets }}
nodeSelector: {{ toJson (merge (dict) $values.nodeSelector (dict "kubernetes.io/os" "linux")) }}
tolerations: {{ toJson $values.tolerations }}
{{- end }}

{{/* These two meet the restricted Pod Security Standard. */}}
{{- define "aliquot.restrictedPod" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "aliquot.restrictedContainer" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "aliquot.image" -}}
{{- $image := .Values.image -}}
{{- $repository := required "Set image.repository to where you pushed the image built from the Dockerfile." $image.repository -}}
image: {{ printf "%s:%v" $repository ($image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{- define "aliquot.container" -}}
name: {{ .component }}
{{ include "aliquot.image" .root }}
resources: {{ toJson (.values | default (get .root.Values .component)).resources }}
terminationMessagePolicy: FallbackToLogsOnError
ports:
  - {name: http, containerPort: 8080}
startupProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 1
  failureThreshold: 300
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 2
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: http}
  timeoutSeconds: 5
  failureThreshold: 6
env:
  - name: NODE_NAME
    valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
  {{- range $name, $value := .root.Values.env }}
  - {name: {{ $name | quote }}, value: {{ $value | toString | quote }}}
  {{- end }}
{{- end }}

{{/* A service account, bound to the ClusterRole of the same name. */}}
{{- define "aliquot.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: aliquot-{{ .component }}
  namespace: {{ .root.Release.Namespace }}
  labels: {{- include "aliquot.labels" .root | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: aliquot-{{ .component }}
  labels: {{- include "aliquot.labels" .root | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: aliquot-{{ .component }}}
subjects:
  - {kind: ServiceAccount, name: aliquot-{{ .component }}, namespace: {{ .root.Release.Namespace | quote }}}
{{- end }}

{{- define "aliquot.policyBinding" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .name }}
  labels: {{- include "aliquot.labels" .root | nindent 4 }}
spec:
  policyName: {{ .name }}
  validationActions: [Deny]
{{- end }}

{{- define "aliquot.spread" -}}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "aliquot.selector" . | nindent 8 }}
{{- end }}

{{- define "aliquot.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: aliquot-{{ .component }}
  namespace: {{ .root.Release.Namespace }}
  labels: {{- include "aliquot.labels" .root | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "aliquot.selector" .component | nindent 6 }}
{{- end }}
