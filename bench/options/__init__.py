"""What each option, mask, cache and awkward array costs, in time and memory."""

MODULES = ("calls", "masks", "flex", "score_mod", "caches", "decoding", "cliffs", "memory")
