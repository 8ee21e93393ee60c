# One node with eight GPUs, all in one pod, so that hand-offs use NVLink.
# First, on the node: install -d -o 65532 /var/cache/kvrelay/{models,compiled,kv}
model:
  name: Qwen/Qwen3-8B

combined:
  enabled: true
  gpus: 8
  prefillWorkers: 2
  decodeWorkers: 6
  options: {cpu-cache-size: 32GiB, disk-cache-size: 512GiB}
  resources:
    requests: {cpu: "64", memory: 384Gi}
    limits: {memory: 384Gi}
  sharedMemory: 8Gi
  # There is no spare GPU, so the old pod finishes its streams and goes before its replacement starts.
  # Nothing is served in between. With a second node, remove this line.
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  modelCache:
    hostPath: {path: /var/cache/kvrelay/models, type: Directory}
  compileCache:
    hostPath: {path: /var/cache/kvrelay/compiled, type: Directory}
  diskCache:
    hostPath: {path: /var/cache/kvrelay/kv, type: Directory}

httpRoute:
  enabled: true
  parentRefs:
    - name: gateway

apiKeySecret:
  name: kvrelay-api-key
