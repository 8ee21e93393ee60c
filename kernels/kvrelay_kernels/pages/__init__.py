"""Copies pages between a pool and flat records, and checksums them on the way.

A record is a page's slab from each group, end to end. Its checksum is the sum, modulo 2**64, of each
32-bit word times an odd weight that depends on the word's place. So any change to one word shows, words
that trade places show, and any number of threads can each add up a part.
"""

WORD_BYTES = 4
WEIGHT_MULTIPLIER = 0x9E3779B1
WEIGHT_SHIFT = 15
