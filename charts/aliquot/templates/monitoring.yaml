{{- with .Values.monitoring }}
{{- if .podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: aliquot
  namespace: {{ $.Release.Namespace }}
  labels: {{ toJson (merge (dict) .labels (include "aliquot.labels" $ | fromYaml)) }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: aliquot}
  podMetricsEndpoints:
    # A share's `namespace` and `pod` are its tenant's, not the plugin's.
    - {port: http, honorLabels: true}
{{- end }}
{{- if .alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: aliquot
  namespace: {{ $.Release.Namespace }}
  labels: {{ toJson (merge (dict) .labels (include "aliquot.labels" $ | fromYaml)) }}
{{- $rules := $.Files.Get "files/alerts.yaml" | fromYaml }}
{{- /* With allocator: scheduler there is no controller, so the second group would always fire. */}}
spec: {{ toJson (dict "groups" (slice $rules.groups 0 (ternary 2 1 (eq $.Values.allocator "controller")))) }}
{{- end }}
{{- if .dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: aliquot-dashboard
  namespace: {{ $.Release.Namespace }}
  labels: {{ toJson (merge (dict "grafana_dashboard" "1") .labels (include "aliquot.labels" $ | fromYaml)) }}
data:
  aliquot.json: {{ $.Files.Get "files/dashboard.json" | toJson }}
{{- end }}
{{- end }}
