# The routers as an InferencePool behind a gateway, with mutual TLS between the pods.
# It needs the Gateway API with its inference extension, an endpoint picker for the pool "kvrelay", and cert-manager.
model:
  name: Qwen/Qwen3-8B

apiKeySecret:
  name: kvrelay-api-key

inferencePool:
  enabled: true
  endpointPicker: {name: kvrelay-epp}

httpRoute:
  enabled: true
  parentRefs:
    - name: inference-gateway
  timeouts: false  # for GKE, where a GCPBackendPolicy's timeoutSec sets the limit

clusterTls:
  certManager: {enabled: true}
