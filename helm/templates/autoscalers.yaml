{{- range $name, $target := pick .Values.workers.autoscaling "waitingTokens" "queuedRequests" "kvUsage" }}
{{- if $target }}
{{- fail (printf "The roles' own targets would override workers.autoscaling.%s. Set it under prefill, decode or colocated." $name) }}
{{- end }}
{{- end }}
{{- range $role, $values := set (include "kvrelay.workerRoles" . | fromYaml) "router" .Values.router }}
{{- with $values.autoscaling }}
{{- if and .enabled (or (eq $role "router") (not ($.Values.keda).enabled)) }}
{{- if not (or .cpuUtilization .waitingTokens .queuedRequests .kvUsage) }}
{{- fail (printf "%s.autoscaling has no target. Set waitingTokens, queuedRequests or kvUsage." $role) }}
{{- end }}
{{- if and (hasSuffix "combined" $role) (or .waitingTokens .kvUsage) }}
{{- fail "waitingTokens and kvUsage are one worker's, and a combined pod has several. Scale it by KEDA, or by queuedRequests." }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "kvrelay.roleMetadata" (dict "root" $ "role" $role) | nindent 2 }}
spec:
  scaleTargetRef:
    {{- include "kvrelay.workloadKind" $values | nindent 4 }}
    name: {{ include "kvrelay.fullname" $ }}-{{ $role }}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  behavior:
    # A pod takes a while to help. Until then the queue that asked for it is still there.
    scaleUp:
      stabilizationWindowSeconds: 30
      policies:
        - {type: Percent, value: 100, periodSeconds: 120}
    # One at a time, so that the others have room for its sequences.
    scaleDown:
      stabilizationWindowSeconds: {{ dig "scaleDownSeconds" 600 . }}
      policies:
        - {type: Pods, value: 1, periodSeconds: 60}
  metrics:
    {{- with .cpuUtilization }}
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ . }}}
    {{- end }}
    {{- with .waitingTokens }}
    - type: Pods
      pods:
        metric: {name: kvrelay_worker_waiting_tokens}
        target: {type: AverageValue, averageValue: {{ int . | quote }}}
    {{- end }}
    {{- with .kvUsage }}
    - type: Pods
      pods:
        metric: {name: kvrelay_worker_kv_usage_ratio}
        target: {type: AverageValue, averageValue: {{ round (mulf . 1000) 0 }}m}
    {{- end }}
    {{- with .queuedRequests }}
    - type: Object
      object:
        describedObject: {apiVersion: v1, kind: Service, name: {{ include "kvrelay.fullname" $ }}}
        metric:
          name: kvrelay_router_queued_requests
          {{- if $.Values.extraModels }}
          selector:
            matchLabels: {model_version: {{ $values.model.version | quote }}}
          {{- end }}
        target: {type: AverageValue, averageValue: {{ int . | quote }}}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
