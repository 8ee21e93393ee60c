"""Serves a decoder that has no native family: transformers' own modules, with our attention plugged in.

A step is given to those modules as a batch of one-token sequences, each with its position. So only attention
can bring two tokens together, and `trace` shows before the download that the model loses nothing by that.

Importing this takes several seconds, which a native model must not pay.
"""

import os

# Some models fetch kernels from a hub as they are built. transformers reads this as it is imported.
os.environ["USE_HUB_KERNELS"] = "0"
