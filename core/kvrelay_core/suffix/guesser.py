"""One sequence's guess at its next tokens, and how far to trust it."""

import math
from collections.abc import Collection, Sequence

from kvrelay_core.suffix.search import END, MAX_MATCH, as_text, longest_match

_MAX_GUESS_TOKENS = 512
# A long prompt becomes text over several searches, from its end, so that no step waits long for it.
_PROMPT_TOKENS_AT_ONCE = 1 << 15
_MAX_PROMPT_TOKENS = 1 << 18
_CONVERSION_COST = 12  # turning a token into text takes as long as searching this many
# A match is taken to go on with the odds `length : doubt`. Each sequence learns its own doubt.
_FIRST_DOUBT, _LEAST_DOUBT, _MOST_DOUBT = 4.0, 0.5, 256.0
_LEARNING_RATE = 0.15


class Guesser:
    """Guesses one sequence's next tokens.

    It compares its guess with the tokens that come, so it learns without a step verifying anything.
    """

    def __init__(self, token_ids: Sequence[int], num_prompt_tokens: int, stops: Collection[int]) -> None:
        self.guess = ""  # the tokens expected next
        self.num_failures = 0  # searches in a row that found nothing
        self.next_search = 0  # the step from which another is worth its time
        self._token_ids, self._stops = token_ids, stops  # the first grows
        self._num_prompt_tokens = num_prompt_tokens
        self._prompt = ""  # its end, at least
        self._answer, self._answer_start = "", max(num_prompt_tokens - MAX_MATCH, 0)
        self._num_followed = 0  # the tokens before the guess
        self._match_length, self._doubt = 0, _FIRST_DOUBT

    @property
    def confidence(self) -> float:
        """The chance that a token of the guess is right, if those before it are."""
        return self._match_length / (self._match_length + self._doubt)

    def answer(self) -> str:
        """The answer so far, after the prompt's last tokens so that a like prompt finds its first token."""
        self._answer += as_text(self._token_ids[self._answer_start + len(self._answer) :])
        return self._answer

    def search(self, answers: Sequence[str]) -> int:
        """Guesses anew, from its own text or these. Returns its cost, in tokens searched."""
        end, piece = self._num_prompt_tokens - len(self._prompt), ""
        if end and len(self._prompt) < _MAX_PROMPT_TOKENS:
            piece = as_text(self._token_ids[max(end - _PROMPT_TOKENS_AT_ONCE, 0) : end])
            self._prompt = piece + self._prompt
        own = self.answer()
        texts = own, self._prompt, *answers
        if match := longest_match(own[-MAX_MATCH:], texts):
            guess = match.text[match.end : match.end + _MAX_GUESS_TOKENS].partition(END)[0]
            if match.text is own:  # what reaches the end of the sequence is a loop
                guess *= _MAX_GUESS_TOKENS // len(guess)
            for stop in self._stops:  # it is drawn, and never computed
                guess = guess.partition(chr(stop))[0] if stop < ord(END) else guess
            self.guess, self._num_followed = guess, len(self._token_ids)
            self._match_length = max(match.length, self._match_length)
        else:
            self._match_length = 0
        self.num_failures = 0 if self.guess else self.num_failures + 1
        return sum(map(len, texts)) + _CONVERSION_COST * len(piece)

    def follow(self) -> None:
        """Takes the tokens that have come off the guess, or drops it if it was wrong."""
        new = as_text(self._token_ids[self._num_followed : self._num_followed + len(self.guess)])
        num_right = len(new)
        while not self.guess.startswith(new[:num_right]):
            num_right -= 1
        is_wrong, confidence = num_right < len(new), self.confidence
        # Logistic regression: doubt settles where as many tokens are right as it predicts.
        surprise = is_wrong * confidence - num_right * (1 - confidence)
        self._doubt = min(max(self._doubt * math.exp(_LEARNING_RATE * surprise), _LEAST_DOUBT), _MOST_DOUBT)
        self._num_followed += num_right
        self.guess = "" if is_wrong else self.guess[num_right:]
        self._match_length = 0 if is_wrong else self._match_length + num_right
