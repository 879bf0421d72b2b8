"""`paceline check`: whether a script computes on several workers what it does in one process.

`trials` launches the script, and `probe` shortens and records it from inside each process, with the
help of `alike` and `overlay`. `comparison` finds the first difference and its likely cause, and
`checking` decides which trials to run and what to say.
"""
