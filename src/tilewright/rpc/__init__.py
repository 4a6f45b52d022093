"""Clients, servers and trackers on the wire protocol of classic TVM, 0.8 to 0.19. See docs/rpc.md."""
