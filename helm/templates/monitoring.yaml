{{- with .Values.monitoring }}
{{- if .serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "kvrelay.metadata" $ | nindent 2 }}
    {{- with .labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels: {{- include "kvrelay.selector" $ | nindent 6 }}
  endpoints:
    {{- $ports := list "http" }}
    {{- range until (include "kvrelay.workersPerPod" $ | int) }}
    {{- $ports = append $ports (print "metrics" (include "kvrelay.portSuffix" .)) }}
    {{- end }}
    {{- range $ports }}
    - port: {{ . }}
      interval: {{ $.Values.monitoring.serviceMonitor.interval }}
      {{- if ne . "http" }}
      authorization:
        credentials: {name: {{ include "kvrelay.clusterSecret" $ }}, key: metrics-key}
      {{- end }}
      # The alerts and the dashboard select by these two.
      relabelings:
        - {action: replace, targetLabel: release, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_instance]}
        - {action: replace, targetLabel: component, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]}
    {{- end }}
{{- end }}
{{- if .dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvrelay.roleMetadata" (dict "root" $ "role" "dashboard") | nindent 2 }}
    {{- with .dashboard.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
data:
  kvrelay.json: | {{- $.Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
{{- end }}
