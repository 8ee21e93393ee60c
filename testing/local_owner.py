"""A MemoryOwner in this process, so that one test can be both a worker and its successor."""

import os
from collections import defaultdict


class LocalOwner:
    has_live_worker = False

    def __init__(self):
        self._segments, self._notes = defaultdict(list), {}
        self.note, self.set_note = self._notes.get, self._notes.__setitem__
        self.why_no_standby = None

    def regions(self):
        return list(self._segments)

    def segments(self, region):
        return self._segments[region]

    def add_segment(self, region, segment):
        self._segments[region].append(segment)

    def forgo_standby(self, reason):
        self.why_no_standby = reason

    def __del__(self):
        for segments in self._segments.values():
            for segment in segments:
                os.close(segment.descriptor)
