"""The ops that write and read KV caches, and the formats of those."""
