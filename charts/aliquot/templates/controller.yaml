{{- if eq .Values.allocator "controller" }}
{{- $part := dict "root" . "component" "controller" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: aliquot-controller
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "aliquot.selector" "controller" | nindent 4 }}
    {{- include "aliquot.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels: {{- include "aliquot.selector" "controller" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "aliquot.selector" "controller" | nindent 8 }}
        {{- include "aliquot.labels" . | nindent 8 }}
    spec:
      {{- include "aliquot.pod" $part | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "aliquot.selector" "controller" | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - {{- include "aliquot.container" $part | nindent 10 }}
          args:
            - controller
            - --namespace={{ .Release.Namespace }}
            - --placement={{ .Values.placement }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: aliquot-controller
  namespace: {{ .Release.Namespace }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "aliquot.selector" "controller" | nindent 6 }}
{{- end }}
