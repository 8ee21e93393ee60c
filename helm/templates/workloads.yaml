{{- range $role, $values := set (include "kvrelay.tiers" . | fromYaml) "router" .Values.router }}
{{- $context := dict "root" $ "role" $role "values" $values }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvrelay.roleMetadata" $context | nindent 2 }}
spec:
  {{- if not $values.autoscaling.enabled }}
  replicas: {{ $values.replicas }}
  {{- end }}
  minReadySeconds: {{ $values.minReadySeconds }}
  {{- /* A router is not ready until its workers are. */}}
  progressDeadlineSeconds: {{ add (max $values.startupSeconds $.Values.workers.startupSeconds) $values.minReadySeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{- toYaml $values.rollingUpdate | nindent 6 }}
  selector:
    matchLabels: {{- include "kvrelay.roleSelector" $context | nindent 6 }}
  template:
    {{- include (ternary "kvrelay.routerPod" "kvrelay.workerPod" (eq $role "router")) $context | nindent 4 }}
{{- if $values.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "kvrelay.roleMetadata" $context | nindent 2 }}
spec:
  maxUnavailable: {{ $values.disruptionBudget.maxUnavailable }}
  # A pod that cannot start must not hold up its node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kvrelay.roleSelector" $context | nindent 6 }}
{{- end }}
{{- end }}
