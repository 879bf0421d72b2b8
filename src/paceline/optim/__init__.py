"""The arithmetic of updates: rules, look-ahead, gossip, PowerSGD, flat steps and LARS."""
