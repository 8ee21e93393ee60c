"""What the delta net and Mamba have in common: a short causal convolution, and a state that decays.

A sequence's "window" holds the convolution's latest inputs, [width - 1, channels], the oldest first. The
convolution's "taps" are [width, channels], in the same order.
"""
