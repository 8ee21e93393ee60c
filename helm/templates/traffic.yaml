{{- /* A file and not flags, so that a change of weight restarts no router. */}}
{{- with include "kvrelay.trafficWeights" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvrelay.roleMetadata" (dict "root" $ "role" "traffic") | nindent 2 }}
data:
  weights.yaml: | {{- . | nindent 4 }}
{{- end }}
