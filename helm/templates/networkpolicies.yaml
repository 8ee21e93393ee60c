{{- if .Values.networkPolicy.enabled }}
{{- $router := dict "root" . "role" "router" }}
{{- $workers := until (include "kvrelay.workersPerPod" . | int) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvrelay.roleMetadata" (dict "root" . "role" "workers") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "kvrelay.workerSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "kvrelay.roleSelector" $router | nindent 14 }}
      ports:
        {{- range $workers }}
        - port: {{ add 50061 . }}
        {{- end }}
    # Every port, because NCCL picks its own. It authenticates nobody, so this rule is all that guards them.
    - from:
        - podSelector:
            matchLabels: {{- include "kvrelay.workerSelector" . | nindent 14 }}
    {{- with .Values.networkPolicy.monitoring }}
    - from: {{- toYaml . | nindent 8 }}
      ports:
        {{- range $workers }}
        - port: {{ add 9400 . }}
        {{- end }}
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvrelay.roleMetadata" $router | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "kvrelay.roleSelector" $router | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8000
        - port: 50051
      {{- with .Values.networkPolicy.clients }}
      from:
        {{- concat . $.Values.networkPolicy.monitoring | toYaml | nindent 8 }}
        - podSelector:
            matchLabels: {{- include "kvrelay.roleSelector" (dict "root" $ "role" "test") | nindent 14 }}
      {{- end }}
{{- end }}
