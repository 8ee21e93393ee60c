# A small model with no GPU, to try the chart on any cluster.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

router:
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 1Gi}

workers:
  gpus: 0
  options: {cpu-threads: 1, kv-cache-size: 512MiB, cpu-cache-size: 256MiB}
  resources:
    requests: {cpu: "1", memory: 3Gi}
    limits: {memory: 3Gi}
  sharedMemory: 64Mi
