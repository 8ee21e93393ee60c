{{- $hasKey := or .Values.apiKeySecret.name (.Values.tenantsSecret).name }}
{{- range .Values.router.env }}{{ $hasKey = or $hasKey (has .name (list "KVRELAY_API_KEY" "VLLM_API_KEY")) }}{{ end }}
{{- $isExposed := or .Values.ingress.enabled .Values.httpRoute.enabled (eq .Values.service.type "LoadBalancer") }}
{{- if and $isExposed (not (or $hasKey .Values.exposeWithoutKey)) }}
{{- fail "The API would be open outside the cluster. Set apiKeySecret.name or tenantsSecret.name or, if something in front checks clients, exposeWithoutKey." }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  {{- include "kvrelay.metadata" . | nindent 2 }}
    app.kubernetes.io/component: router
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  ipFamilies: [{{ .Values.ipFamily }}]
  selector: {{- include "kvrelay.roleSelector" (dict "root" . "role" "router") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
    - {name: grpc, port: {{ .Values.service.grpcPort }}, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvrelay.roleMetadata" (dict "root" . "role" "workers") | nindent 2 }}
spec:
  clusterIP: None
  ipFamilies: [{{ .Values.ipFamily }}]
  # Routers learn from a worker itself whether it serves. They must know a new pod before Kubernetes stops
  # an old one, whatever DNS has cached, and must keep a draining pod until its sequences have moved.
  publishNotReadyAddresses: true
  selector: {{- include "kvrelay.workerSelector" . | nindent 4 }}
    kvrelay/leads: "true"  # of a worker's pods, only the first talks to routers
  ports:
    {{- range until (include "kvrelay.workersPerPod" . | int) }}
    {{- $suffix := include "kvrelay.portSuffix" . }}
    - {name: grpc{{ $suffix }}, port: {{ add 50061 . }}, targetPort: grpc{{ $suffix }}}
    - {name: metrics{{ $suffix }}, port: {{ add 9400 . }}, targetPort: metrics{{ $suffix }}}
    {{- end }}
