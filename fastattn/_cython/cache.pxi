# The pages of a KVCache.
