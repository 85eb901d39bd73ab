"""Compaction: a rewrite of a conversation that keeps its task, and the backend's cache."""
