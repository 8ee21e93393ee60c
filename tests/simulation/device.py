"""A device whose tokens depend on every KV entry that it really reads, and what it should produce."""

from kvrelay_core.plan import StepResult
from kvrelay_core.request import TokenLogprobs

VOCAB_SIZE = 24
GARBAGE = 0
NAN = -1  # hash() never gives it
_FIRST_STATE = 1


def _entry(context, state, token_id):
    return NAN if NAN in context or state == NAN else hash((*context, state, token_id))


def _draw(entry, seed, choice):
    return hash((entry, seed, choice)) % VOCAB_SIZE


def score(entry):
    """Stands in for logprobs. Unlike a token, it is never right by chance."""
    return TokenLogprobs(entry)


def undisturbed(prompt, params, choice, recurrent):
    """The whole sequence, and the KV entry of each token but the last."""
    token_ids, entries, state = list(prompt), [], _FIRST_STATE
    while True:
        entries.append(_entry(entries, state, token_ids[len(entries)]))
        if recurrent:
            state = hash((state, entries[-1]))
        if len(entries) == len(token_ids):
            token_ids.append(_draw(entries[-1], params.seed, choice))
            if token_ids[-1] in params.stop_token_ids or len(token_ids) == len(prompt) + params.max_tokens:
                return token_ids, entries


class _Row:
    def __init__(self, admission):
        self.admission = admission
        self.table = []
        self.length = admission.num_computed
        self.next_token_id = admission.token_ids[-1]
        self.state = _FIRST_STATE


class Device:
    """`guard` is told of each access to a page, before it happens."""

    def __init__(self, layout, guard):
        self._page_size = layout.page_size
        self._recurrent = layout.num_snapshots > 0
        self._guard = guard
        self._memory = [[GARBAGE] * layout.page_size for _ in range(layout.num_pages + layout.num_snapshots)]
        self.rows = {}
        self.overflows_next = False  # a passing fault: the next entry that it computes is not finite

    def read(self, page):
        self._guard.before_read(page)
        return list(self._memory[page])

    def write(self, page, entries):
        self._guard.before_write(page)
        self._memory[page] = list(entries)

    def run(self, plan):
        for admission in plan.admissions:
            self.rows[admission.row] = _Row(admission)
        for update in plan.table_updates:
            table = self.rows[update.row].table
            assert update.first_index == len(table), "a page table has a gap or an overlap"
            table += update.pages
        for source, target in plan.page_copies:
            self.write(target, self.read(source))
        for row, snapshot in plan.state_restores:
            self.rows[row].state = self.read(snapshot)[0]

        last_entries = {
            row: self._compute(row, [self.rows[row].next_token_id])[0] for row in plan.decode_rows
        }
        prompt_logprobs = {}
        for chunk in plan.chunks:
            entries = self._compute(chunk.row, chunk.token_ids)
            last_entries[chunk.row] = entries[-1]
            prompt_logprobs[chunk.row] = [score(entry) for entry in entries[: len(chunk.score_token_ids)]]

        for row, snapshot in plan.state_saves:
            self.write(snapshot, [self.rows[row].state] * self._page_size)
        token_ids = [self._sample(self.rows[row], last_entries[row]) for row in plan.sampled_rows]
        logprobs = {row: [score(last_entries[row])] for row in plan.sampled_rows}
        return StepResult(token_ids, logprobs, prompt_logprobs)

    def _compute(self, index, token_ids):
        row, size = self.rows[index], self._page_size
        start = row.length
        context = [entry for page in row.table[: -(-start // size)] for entry in self.read(page)][:start]
        for token_id in token_ids:
            context.append(NAN if self.overflows_next else _entry(context, row.state, token_id))
            self.overflows_next = False
            page = row.table[row.length // size]
            self._guard.before_write(page)
            self._memory[page][row.length % size] = context[-1]
            row.length += 1
            if self._recurrent:
                row.state = NAN if context[-1] == NAN else hash((row.state, context[-1]))
        return context[start:]

    def _sample(self, row, entry):
        row.next_token_id = _draw(entry, row.admission.params.seed, row.admission.choice)
        return [] if entry == NAN else [row.next_token_id]
