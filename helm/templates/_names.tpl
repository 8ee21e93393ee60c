{{/* Short enough for the longest suffix, "-colocated", in 63 characters. */}}
{{- define "kvrelay.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-kvrelay" .Release.Name) (contains "kvrelay" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | replace "." "-" | trunc 53 | trimSuffix "-" -}}
{{- end }}

{{- define "kvrelay.selector" -}}
app.kubernetes.io/name: kvrelay
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kvrelay.labels" -}}
{{ include "kvrelay.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* The next two take a dict of `root` and `role`. */}}
{{- define "kvrelay.roleSelector" -}}
{{ include "kvrelay.selector" .root }}
app.kubernetes.io/component: {{ .role }}
{{- end }}

{{- define "kvrelay.roleMetadata" -}}
name: {{ include "kvrelay.fullname" .root }}-{{ .role }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "kvrelay.labels" .root | nindent 2 }}
  app.kubernetes.io/component: {{ .role }}
{{- end }}

{{- define "kvrelay.metadata" -}}
name: {{ include "kvrelay.fullname" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "kvrelay.labels" . | nindent 2 }}
{{- end }}

{{/* Every worker, in either layout, so that pods on their way out are still found and still fenced in. */}}
{{- define "kvrelay.workerSelector" -}}
{{ include "kvrelay.selector" . }}
kvrelay/worker: "true"
{{- end }}

{{/* Takes a role's values. A worker that spans nodes starts, fails and is replaced as one group of pods. */}}
{{- define "kvrelay.workloadKind" -}}
{{- if gt (int .nodes) 1 -}}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
{{- else -}}
apiVersion: apps/v1
kind: Deployment
{{- end -}}
{{- end }}

{{- define "kvrelay.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (ternary (include "kvrelay.fullname" .) "default" .Values.serviceAccount.create) -}}
{{- end }}

{{- define "kvrelay.clusterSecret" -}}
{{- .Values.clusterSecret.existingSecret | default (printf "%s-cluster" (include "kvrelay.fullname" .)) -}}
{{- end }}

{{/* Nothing, without mutual TLS. */}}
{{- define "kvrelay.tlsSecret" -}}
{{- $tls := .Values.clusterTls -}}
{{- if ($tls.certManager).enabled }}{{ include "kvrelay.fullname" . }}-tls{{ else }}{{ $tls.existingSecret }}{{ end -}}
{{- end }}

{{- define "kvrelay.tlsMode" -}}
{{- if include "kvrelay.tlsSecret" . }}{{ .Values.clusterTls.mode | default "require" }}{{ else }}off{{ end -}}
{{- end }}

{{/* YAML that maps each worker role in use to its values, merged over `workers`. */}}
{{- define "kvrelay.workerRoles" -}}
{{- $roles := dict -}}
{{- $names := list "prefill" "decode" -}}
{{- if and .Values.colocated.enabled (.Values.combined).enabled -}}
{{- fail "colocated and combined are two layouts. Enable one of them." -}}
{{- else if .Values.colocated.enabled -}}
{{- $names = list "colocated" -}}
{{- else if (.Values.combined).enabled -}}
{{- $names = list "combined" -}}
{{- end -}}
{{- range $names -}}
{{- $_ := set $roles . (mergeOverwrite (deepCopy $.Values.workers) (deepCopy (get $.Values .))) -}}
{{- end -}}
{{- toYaml $roles -}}
{{- end }}

{{/* A pod's workers count their ports up from 50061 for gRPC, and from 9400 for metrics. */}}
{{- define "kvrelay.workersPerPod" -}}
{{- if (.Values.combined).enabled }}{{ add .Values.combined.prefillWorkers .Values.combined.decodeWorkers }}{{ else }}1{{ end -}}
{{- end }}

{{/* Takes the index of a worker in its pod, and gives what follows "grpc" or "metrics" in its ports' names. */}}
{{- define "kvrelay.portSuffix" -}}
{{- if . }}-{{ . }}{{ end -}}
{{- end }}
