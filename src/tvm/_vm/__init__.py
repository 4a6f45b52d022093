"""What lies behind Relay's virtual machine and executors: one Plan, with the tuples that its ports are grouped in."""
