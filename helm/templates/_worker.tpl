{{/* A worker's pod template, apart from the workload that runs it. Takes a dict of `root`, `role` and `values`,
     and `follows` for the pods of a worker's further nodes. */}}
{{- define "kvrelay.workerPod" -}}
{{- $flags := dict "port" 50061 "kv-port" 50071 "metrics-port" 9400 "device" (ternary "cuda" "cpu" (gt (int .values.gpus) 0)) -}}
{{- if .values.diskCache }}{{ $_ := set $flags "disk-cache" "/cache/kv" }}{{ end -}}
{{- if .values.standby }}{{ $_ := set $flags "standby" true }}{{ end -}}
{{- $labels := merge (include "kvrelay.roleSelector" . | fromYaml) (include "kvrelay.workerSelector" .root | fromYaml) -}}
{{- $_ := set $labels "kvrelay/leads" (ternary "false" "true" (hasKey . "follows")) -}}
{{- if gt (int .values.nodes) 1 -}}
{{- /* The LeaderWorkerSet controller sets both variables. */ -}}
{{- $_ := merge $flags (dict "nnodes" .values.nodes "node-rank" "$(LWS_WORKER_INDEX)" "master-addr" "$(LWS_LEADER_ADDRESS)" "master-port" 50081) -}}
{{- end -}}
{{- include "kvrelay.checkRanks" . -}}
{{- $devices := deepCopy .values.rdma.resources -}}
{{- $tolerations := .values.tolerations -}}
{{- if .values.gpus -}}
{{- $_ := set $devices .values.gpuResource .values.gpus -}}
{{- $tolerations = append $tolerations (dict "key" .values.gpuResource "operator" "Exists" "effect" "NoSchedule") -}}
{{- end -}}
metadata:
  labels:
    {{- merge $labels .values.podLabels | toYaml | nindent 4 }}
  {{- with .values.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- include "kvrelay.podBasics" . | nindent 2 }}
  terminationGracePeriodSeconds: {{ add .values.drainSeconds 10 }}
  {{- with .values.runtimeClassName }}
  runtimeClassName: {{ . | quote }}
  {{- end }}
  {{- with .values.affinity }}
  affinity: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with $tolerations }}
  tolerations: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- /* Not over zones: KV that crosses one is slower, and is billed. */}}
  {{- include "kvrelay.spread" (set (omit .) "topologies" (list "kubernetes.io/hostname")) | nindent 2 }}
  containers:
    - name: kvrelay
      {{- include "kvrelay.image" . | nindent 6 }}
      {{- include "kvrelay.command" (set (omit .) "flags" $flags) | nindent 6 }}
      env:
        {{- include "kvrelay.env" . | nindent 8 }}
        {{- include "kvrelay.secretVariable" (list "KVRELAY_METRICS_KEY" (dict "name" (include "kvrelay.clusterSecret" .root) "key" "metrics-key" "optional" true)) | nindent 8 }}
        - {name: TRITON_CACHE_DIR, value: /cache/compiled/triton}
        - {name: CUDA_CACHE_PATH, value: /cache/compiled/cuda}
        {{- range $name, $value := .values.nccl }}
        - {name: {{ $name }}, value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}}
        {{- end }}
        {{- with .values.env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      ports:
        - {name: grpc, containerPort: 50061}
        - {name: kv, containerPort: 50071}
        - {name: metrics, containerPort: 9400}
      {{- /* /ready to start, since /live would pass a load that never ends. */}}
      {{- include "kvrelay.probes" (dict "values" .values "port" "metrics" "started" "/ready" "ready" "/ready") | nindent 6 }}
      resources: {{- mergeOverwrite (deepCopy .values.resources) (dict "limits" $devices) | toYaml | nindent 8 }}
      securityContext: {{- toYaml .root.Values.securityContext | nindent 8 }}
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
        {{- include "kvrelay.mounts" . | nindent 8 }}
        - {name: compile-cache, mountPath: /cache/compiled}
        - {name: shm, mountPath: /dev/shm}
        {{- if .values.diskCache }}
        - {name: disk-cache, mountPath: /cache/kv}
        {{- end }}
  volumes:
    {{- include "kvrelay.volumes" . | nindent 4 }}
    {{- include "kvrelay.volume" (list "compile-cache" .values.compileCache) | nindent 4 }}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ .values.sharedMemory }}}
    {{- with .values.diskCache }}
    {{- include "kvrelay.volume" (list "disk-cache" .) | nindent 4 }}
    {{- end }}
{{- end }}

{{- define "kvrelay.checkRanks" -}}
{{- $layers := get .values.options "pipeline-layers" -}}
{{- $stages := len (splitList "," (ternary (join "," $layers) (toString $layers) (kindIs "slice" $layers))) -}}
{{- $ranks := get .values.options "pipeline-parallel-size" | default $stages -}}
{{- range $name := list "tensor-parallel-size" "data-parallel-size" -}}
{{- $ranks = mul $ranks (get $.values.options $name | default 1) -}}
{{- end -}}
{{- $gpus := mul .values.gpus .values.nodes -}}
{{- if or (and $gpus (ne $gpus $ranks)) (mod $ranks .values.nodes) -}}
{{- fail (printf "A %s worker has %d rank(s), but gpus is %v and nodes is %v. Make their product that of tensor-parallel-size, pipeline-parallel-size and data-parallel-size under options." .role $ranks .values.gpus .values.nodes) -}}
{{- end -}}
{{- end }}
