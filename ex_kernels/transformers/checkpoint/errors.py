"""What `load` raises of a checkpoint."""


class CheckpointError(ValueError):
    """A checkpoint is damaged, incomplete or of an unsupported kind. The text names the file, tensor or setting."""
