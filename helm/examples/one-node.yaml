# One node with eight GPUs, all in use. First, on the node: install -d -o 65532 /var/cache/kvrelay/{models,compiled,kv}
model:
  name: Qwen/Qwen3-8B

workers:
  options: {cpu-cache-size: 32GiB, disk-cache-size: 512GiB}
  resources:
    requests: {cpu: "8", memory: 48Gi}
    limits: {memory: 48Gi}
  # There is no spare GPU, so an old pod goes before its replacement starts.
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  modelCache:
    hostPath: {path: /var/cache/kvrelay/models, type: Directory}
  compileCache:
    hostPath: {path: /var/cache/kvrelay/compiled, type: Directory}
  diskCache:
    hostPath: {path: /var/cache/kvrelay/kv, type: Directory}

prefill:
  replicas: 2

decode:
  replicas: 6

httpRoute:
  enabled: true
  parentRefs:
    - name: gateway

apiKeySecret:
  name: kvrelay-api-key
