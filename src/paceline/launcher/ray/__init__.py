"""`paceline run --ray`. Ray finds room, and an agent in each actor offers it at the head server.

The launcher itself never imports Ray, which sets signal handlers, waits for minutes where it cannot
be interrupted, and ends its process when it loses the cluster. A child, the driver, bears all that.
"""
