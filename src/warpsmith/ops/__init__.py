"""The ops, one folder to a family."""
