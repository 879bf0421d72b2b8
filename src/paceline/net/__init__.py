"""How bytes travel: frames over TCP or TLS, proof of a secret, and shared memory. No torch."""

from paceline.net.peers import dial_peer, has_relay, listen_for_peers, on_head

__all__ = ["dial_peer", "has_relay", "listen_for_peers", "on_head"]
