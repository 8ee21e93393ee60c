"""The signature of a thinking block. Clients send back only the blocks that have one.

It proves nothing. Where the block's text is omitted it carries that text, for the model's next turn.
"""

import base64

_PREFIX = "kvrelay1:"


def signature_of(omitted: str) -> str:
    return _PREFIX + base64.b64encode(omitted.encode()).decode()


def omitted_thinking(signature: str) -> str:
    """Empty for a signature that is another server's, or damaged."""
    try:
        return base64.b64decode(signature[len(_PREFIX) :]).decode() if signature.startswith(_PREFIX) else ""
    except ValueError:
        return ""
