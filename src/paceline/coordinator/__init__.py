"""The decisions of a run, as state machines: messages and the time go in, messages come out.

Only `driver` imports a socket, a clock or a thread, and nothing imports torch. So any driver can
replay a run.
"""
