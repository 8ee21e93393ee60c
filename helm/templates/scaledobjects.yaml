{{/* PromQL for how many pods the load would fill. Takes a dict of `root` and a workload's `values`. */}}
{{- define "kvrelay.neededPods" -}}
{{- $ours := printf `namespace="%s",release="%s"` .root.Release.Namespace .root.Release.Name -}}
{{- if .root.Values.extraModels }}{{ $ours = printf `%s,model_version="%s"` $ours .values.model.version }}{{ end -}}
{{- $prefill := printf `max(avg_over_time(kvrelay_fleet_needed_workers{%s,work="prefill"}[1m])) + max(avg_over_time(kvrelay_fleet_backlog_seconds{%[1]s}[1m])) / 60` $ours -}}
{{- $decode := printf `max(avg_over_time(kvrelay_fleet_needed_workers{%s,work="decode"}[1m]))` $ours -}}
{{- with .values -}}
{{- if ne .role "combined" -}}
{{ get (dict "prefill" $prefill "decode" $decode "colocated" (print $prefill " + " $decode)) .role }}
{{- else if eq ($.root.Values.roles | default "") "auto" -}}
({{ $prefill }} + {{ $decode }}) / {{ add .prefillWorkers .decodeWorkers }}
{{- else -}}
{{- /* The greater of the two tiers' needs. */ -}}
({{ $prefill }}) / {{ .prefillWorkers }} > {{ $decode }} / {{ .decodeWorkers }} or {{ $decode }} / {{ .decodeWorkers }}
{{- end -}}
{{- end -}}
{{- end }}

{{- if (.Values.keda).enabled }}
{{- $keda := .Values.keda }}
{{- $url := required "KEDA reads the routers' metrics from Prometheus. Set keda.prometheusUrl." $keda.prometheusUrl }}
{{- range $role, $values := include "kvrelay.workerRoles" . | fromYaml }}
{{- with $values.autoscaling }}
{{- if .enabled }}
{{- $name := printf "%s-%s" (include "kvrelay.fullname" $) $role }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "kvrelay.roleMetadata" (dict "root" $ "role" $role) | nindent 2 }}
spec:
  scaleTargetRef:
    {{- include "kvrelay.workloadKind" $values | nindent 4 }}
    name: {{ $name }}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  pollingInterval: 15
  advanced:
    horizontalPodAutoscalerConfig:
      name: {{ $name }}  # KEDA's own could pass 63 characters
      behavior:
        scaleUp:
          stabilizationWindowSeconds: 0
        # One at a time, so that the others have room for its sequences.
        scaleDown:
          stabilizationWindowSeconds: {{ dig "scaleDownSeconds" 300 . }}
          policies:
            - {type: Pods, value: 1, periodSeconds: 60}
  triggers:
    - type: prometheus
      metricType: AverageValue
      {{- with $keda.authenticationRef }}
      authenticationRef: {{ toJson . }}
      {{- end }}
      {{- /* Missing metrics must not read as no load. */}}
      {{- $trigger := dict "serverAddress" $url "threshold" (toString (.utilization | default 0.7)) "ignoreNullValues" "false" }}
      {{- $_ := set $trigger "query" (include "kvrelay.neededPods" (dict "root" $ "values" $values)) }}
      metadata: {{- mergeOverwrite $trigger ($keda.triggerMetadata | default dict) | toYaml | nindent 8 }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
