"""Splits a model among the processes of a group: as a pipeline, by tensors, or as a hybrid."""
