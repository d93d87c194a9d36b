"""Dense models: embeddings in, outputs out. What a model of your own needs is named here."""

from recpatch.models.interface import ModelInputs, ModelSpec, Sequence, SequenceSpec, TaskSpec

__all__ = ["ModelInputs", "ModelSpec", "Sequence", "SequenceSpec", "TaskSpec"]
