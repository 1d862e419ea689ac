"""Our modules that stand in for those of a transformers model."""
