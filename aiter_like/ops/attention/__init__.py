"""GQA, dense and sparse MLA, the indexer, and their schedules."""
