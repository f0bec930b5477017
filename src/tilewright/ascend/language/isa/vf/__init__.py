"""Vector functions (VFs): loops that keep their values in vector registers, and run as one piece of work."""
