# KV over NCCL on InfiniBand or RoCE. NEVER RUN ON SUCH HARDWARE: the names depend on your device plugin and fabric.
# The container runtime must allow unlimited locked memory (LimitMEMLOCK=infinity for containerd).
# Only for workers without tensor, pipeline or expert parallelism: the others move KV between machines by TCP.
# If NCCL fails, KV moves by TCP and kvrelay_kv_fallbacks_total rises.
model:
  name: Qwen/Qwen3-8B

workers:
  replicas: 2
  options:
    kv-transports: [nccl, tcp]
  rdma:
    resources: {rdma/ib: 1}
  nccl:
    NCCL_SOCKET_IFNAME: eth0
    NCCL_IB_HCA: mlx5
    NCCL_DEBUG: WARN
