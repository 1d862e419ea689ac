"""Reads quantised checkpoints into patched models."""
