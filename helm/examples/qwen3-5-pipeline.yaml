# A 4-bit Qwen3.5 hybrid in three uneven stages, on one node with three small GPUs.
# Run only with a tiny model of this architecture: the memory and CPU figures are estimates.
model:
  name: Qwen/Qwen3.5-27B-GPTQ-Int4
  maxLength: 32K

colocated:
  enabled: true
  gpus: 3
  options:
    pipeline-parallel-size: 3
    pipeline-layers: [19, 26, 19]  # 9 GiB each: the embedding and the head are as large as 7 layers
    kv-cache-dtype: fp8
    max-num-seqs: 8
    cpu-cache-size: 4GiB  # for each rank
  resources:
    requests: {cpu: "6", memory: 32Gi}
    limits: {memory: 32Gi}
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
