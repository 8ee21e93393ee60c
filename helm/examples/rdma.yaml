# KV by NIXL on InfiniBand or RoCE. NEVER RUN ON SUCH HARDWARE: the names depend on your device plugin and fabric.
# The container runtime must allow unlimited locked memory (LimitMEMLOCK=infinity for containerd).
# RDMA carries the pages in the clear, and no NetworkPolicy sees it.
# If NIXL fails, KV moves by the next transport: the workers' logs say why, and kvrelay_kv_fallbacks_total rises.
model:
  name: Qwen/Qwen3-8B

workers:
  replicas: 2
  options:
    kv-transports: [nixl, nccl, tcp]
  rdma:
    resources: {rdma/ib: 1}
  env:
    - {name: UCX_NET_DEVICES, value: "mlx5_0:1"}  # the pod's device and port; by default UCX tries all
  nccl:
    NCCL_SOCKET_IFNAME: eth0
    NCCL_IB_HCA: mlx5
    NCCL_DEBUG: WARN
