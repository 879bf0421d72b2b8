"""What `paceline plan` says of a script, from its first batch."""
