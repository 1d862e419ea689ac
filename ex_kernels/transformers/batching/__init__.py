"""Runs the batches that transformers' continuous batching schedules."""
