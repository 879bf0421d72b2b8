"""A script that steps its own optimizers, where paceline has to make the update in its place."""
