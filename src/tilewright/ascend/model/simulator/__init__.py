"""The checking simulator: runs a program's blocks on data, and reports what a device would get wrong."""
