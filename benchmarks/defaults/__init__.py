"""How well each strategy and codec learns at its defaults."""
