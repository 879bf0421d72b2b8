"""How bytes travel: frames over TCP or TLS, proof of a secret, and shared memory. No torch."""
