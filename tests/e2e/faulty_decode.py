"""`kvrelay`, with an engine that misbehaves once prefill hands it a sequence with one of these seeds."""

import time

DAWDLE_SEED = 9000  # every step from then on is slow, so that a short stream can be caught running
FORGET_SEED = 9100  # plus a cache group's number: the sequence's page there, or its state, is zeroed
_DAWDLE_S = 0.3

if __name__ == "__main__":
    from kvrelay_cli.main import main
    from kvrelay_engine.cache_memory import CacheMemory

    init, prepare, seeds, tables = CacheMemory.__init__, CacheMemory.prepare, set(), []

    def noting_init(self, specs, *others):
        init(self, specs, *others)
        tables[:] = [spec.entry.table for spec in specs]

    def faulty_prepare(self, plan, copier):
        prepare(self, plan, copier)
        for admission in plan.admissions:
            if len(admission.token_ids) == admission.num_prompt_tokens + 1:
                seeds.add(admission.params.seed)
            if (group := admission.params.seed - FORGET_SEED) in range(len(self.caches)):
                updates = [update for update in plan.table_updates if update.row == admission.row]
                pages = [page for update in updates if update.table == tables[group] for page in update.pages]
                recurrent = self.caches[group] is not self.pools[group]
                # The first page may have left a window, or be too short for a compressed entry.
                self.caches[group][admission.row if recurrent else pages[1]].zero_()
        if DAWDLE_SEED in seeds:
            time.sleep(_DAWDLE_S)

    CacheMemory.__init__, CacheMemory.prepare = noting_init, faulty_prepare
    main()
