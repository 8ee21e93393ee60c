"""From what a client sent to a Job. Input is validated here, once, and trusted from then on."""
