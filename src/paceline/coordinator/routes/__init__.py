"""The coordinator's half of each exchange: how its decisions reach whoever holds the tensors."""
