{{- with .Values.httpRoute }}
{{- if .enabled }}
{{- if not .parentRefs }}{{ fail "httpRoute needs a Gateway. Name one in httpRoute.parentRefs." }}{{ end }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "kvrelay.metadata" $ | nindent 2 }}
spec:
  parentRefs: {{- toYaml .parentRefs | nindent 4 }}
  {{- with .hostnames }}
  hostnames: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    - matches:
        {{- range .paths }}
        - path: {type: PathPrefix, value: {{ . | quote }}}
        {{- end }}
      {{- if dig "timeouts" true . }}
      # No limit: a gateway's default would cut long streams short.
      timeouts: {request: 0s}
      {{- end }}
      backendRefs:
        {{- if ($.Values.inferencePool).enabled }}
        - {group: inference.networking.k8s.io, kind: InferencePool, name: {{ include "kvrelay.fullname" $ }}}
        {{- else }}
        - {name: {{ include "kvrelay.fullname" $ }}, port: {{ $.Values.service.port }}}
        {{- end }}
{{- end }}
{{- end }}
