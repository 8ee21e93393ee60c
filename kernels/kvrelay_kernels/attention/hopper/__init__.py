"""Prefill on sm_90, in Gluon, Triton's lower-level dialect. It does the same items as the portable kernel.

One warp draws tasks and fetches their pages by TMA. Two groups of four warps take 64 rows each. A group
starts one step's scores and the step before's sums together, then leaves the tensor cores to the other
group while it works out the softmax.
"""
