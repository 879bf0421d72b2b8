"""A worker: its way through a pass, and its link to the coordinator.

One file has the step from top to bottom. Which one depends on the script and on the strategy:

    spmd/passes.py      the script steps its own optimizer under `sync` or a background strategy,
                        as it would under DDP. Start here
    piecewise.py        the script calls `run.step`
    pushes/passes.py    the script steps by itself, and servers or peers make the update
    split_passes.py     the model is split among processes
    solo_passes.py      there is no launcher
    virtual_passes.py   the script stands for the workers of a simulation

`loops.py` chooses among them, and `passes.py` has what they share: entering and leaving the loop.
"""
