"""What `optx.plot` is made of: reading a log, and drawing what was read."""
