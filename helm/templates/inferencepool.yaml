{{- if (.Values.inferencePool).enabled }}
{{- $picker := .Values.inferencePool.endpointPicker | default dict }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "kvrelay.metadata" . | nindent 2 }}
spec:
  # The routers, never the workers: a request that went straight to a worker would not outlive it.
  selector:
    matchLabels: {{- include "kvrelay.roleSelector" (dict "root" . "role" "router") | nindent 6 }}
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: {{ required "An InferencePool needs an endpoint picker. Name its Service in inferencePool.endpointPicker.name." $picker.name | quote }}
    port: {number: {{ $picker.port | default 9002 }}}
    failureMode: {{ $picker.failureMode | default "FailOpen" }}
{{- end }}
