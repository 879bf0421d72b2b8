"""The variables that a script carries from batch to batch, and from epoch to epoch."""
