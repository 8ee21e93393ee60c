"""How busy a worker is."""

from dataclasses import dataclass

# A worker is promised this much more than it can hold, so that it never idles while a prompt is computed.
_RUN_AHEAD_SHARE = 1 / 8
# Replays wait in the router behind this much prefill, so that one crash does not bury the survivors.
_REPLAY_BACKLOG_TOKENS = 8192


@dataclass(slots=True)
class Load:
    """A worker's last report, plus what this router has done to it since."""

    capacity_tokens: int
    max_num_seqs: int
    own_sequences: int = 0  # started by this router
    foreign_sequences: int = 0  # started by other routers
    inbound_sequences: int = 0  # will come once another worker hands them off
    inbound_tokens: int = 0
    unadmitted_tokens: int = 0  # of own sequences that have no pages yet
    waiting_tokens: int = 0  # as reported: any router's, and the preempted
    used_tokens: int = 0
    backlog_tokens: int = 0  # of own sequences, still to be prefilled
    foreign_backlog_tokens: int = 0

    @property
    def num_sequences(self) -> int:
        return self.own_sequences + self.foreign_sequences + self.inbound_sequences

    @property
    def promised_tokens(self) -> int:
        return self.used_tokens + self.inbound_tokens + max(self.unadmitted_tokens, self.waiting_tokens)

    @property
    def queue_tokens(self) -> int:
        """The prefill work that a new prompt would find here."""
        return max(self.backlog_tokens, self.waiting_tokens) + self.foreign_backlog_tokens

    @property
    def has_room(self) -> bool:
        """Whether one more sequence may be promised a place here. An idle worker always has room."""
        return self.num_sequences < self.max_num_seqs * (
            1 + _RUN_AHEAD_SHARE
        ) and self.promised_tokens < self.capacity_tokens * (1 + _RUN_AHEAD_SHARE)

    @property
    def takes_replay(self) -> bool:
        return self.backlog_tokens < _REPLAY_BACKLOG_TOKENS
