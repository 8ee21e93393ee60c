{{- range $role, $values := set (include "kvrelay.workerRoles" . | fromYaml) "router" .Values.router }}
{{- $context := dict "root" $ "role" $role "values" $values }}
---
{{ include "kvrelay.workloadKind" $values }}
metadata:
  {{- include "kvrelay.roleMetadata" $context | nindent 2 }}
spec:
  {{- if not $values.autoscaling.enabled }}
  replicas: {{ $values.replicas }}
  {{- end }}
  {{- if gt (int $values.nodes) 1 }}
  {{- if gt (len (printf "%s-%s" (include "kvrelay.fullname" $) $role)) 48 }}
  {{- fail "A LeaderWorkerSet's name must leave room for those of its pods. Set a fullnameOverride of up to 38 characters." }}
  {{- end }}
  # The first node is not ready until the others have joined it.
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{- toYaml $values.rollingUpdate | nindent 6 }}
  leaderWorkerTemplate:
    size: {{ $values.nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      {{- include "kvrelay.workerPod" $context | nindent 6 }}
    workerTemplate:
      {{- include "kvrelay.workerPod" (set (omit $context) "follows" true) | nindent 6 }}
  {{- else }}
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
  {{- end }}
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
