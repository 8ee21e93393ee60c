"""The constants of tables.py as Triton constexprs. Records are addressed in words."""

import triton.language as tl

from kvrelay_kernels.sampling import reference, tables
from kvrelay_kernels.sampling.tables import EDIT, EDIT_SPANS, LOGPROBS, SETTINGS, num_words, word_of

INF = tl.constexpr(float("inf"))
FLOAT32_MAX = tl.constexpr(tables.FLOAT32_MAX)
GROUP_SIZE = tl.constexpr(tables.GROUP_SIZE)
MAX_PENALTY_COUNT = tl.constexpr(tables.MAX_PENALTY_COUNT)
MIN_LOGPROB = tl.constexpr(tables.MIN_LOGPROB)
NO_DRAFT = tl.constexpr(tables.NO_DRAFT)
NO_TOKEN = tl.constexpr(tables.NO_TOKEN)

MIX_FIRST = tl.constexpr(reference.MIX_FIRST)
MIX_SECOND = tl.constexpr(reference.MIX_SECOND)
LARGEST_UNIFORM = tl.constexpr(reference.LARGEST_UNIFORM)

SETTINGS_WORDS = tl.constexpr(num_words(SETTINGS))
KEY_LOW = tl.constexpr(word_of(SETTINGS, "key_low"))
KEY_HIGH = tl.constexpr(word_of(SETTINGS, "key_high"))
SCALE = tl.constexpr(word_of(SETTINGS, "scale"))
TRUNCATED = tl.constexpr(word_of(SETTINGS, "truncated"))
MIN_P_GAP = tl.constexpr(word_of(SETTINGS, "min_p_gap"))
TOP_K = tl.constexpr(word_of(SETTINGS, "top_k"))
TOP_P = tl.constexpr(word_of(SETTINGS, "top_p"))
PENALISED = tl.constexpr(word_of(SETTINGS, "penalised"))
REPETITION_PENALTY = tl.constexpr(word_of(SETTINGS, "repetition_penalty"))
FREQUENCY_PENALTY = tl.constexpr(word_of(SETTINGS, "frequency_penalty"))
PRESENCE_PENALTY = tl.constexpr(word_of(SETTINGS, "presence_penalty"))
FIRST_STOP_POSITION = tl.constexpr(word_of(SETTINGS, "first_stop_position"))

SPANS_WORDS = tl.constexpr(num_words(EDIT_SPANS))
EDITS_START = tl.constexpr(word_of(EDIT_SPANS, "edits_start"))
NUM_EDITS = tl.constexpr(word_of(EDIT_SPANS, "num_edits"))
MASK_START = tl.constexpr(word_of(EDIT_SPANS, "mask_start"))

EDIT_WORDS = tl.constexpr(num_words(EDIT))
TOKEN_ID = tl.constexpr(word_of(EDIT, "token_id"))
BIAS = tl.constexpr(word_of(EDIT, "bias"))
IS_STOP = tl.constexpr(word_of(EDIT, "is_stop"))

LOGPROBS_WORDS = tl.constexpr(num_words(LOGPROBS))
LOGPROB = tl.constexpr(word_of(LOGPROBS, "logprob"))
TOP_TOKEN_IDS = tl.constexpr(word_of(LOGPROBS, "top_token_ids"))
TOP_LOGPROBS = tl.constexpr(word_of(LOGPROBS, "top_logprobs"))
