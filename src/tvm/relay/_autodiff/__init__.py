"""Gradients of Relay programs. `inlining` leaves only operators and ifs, and `reverse` goes back through those."""
