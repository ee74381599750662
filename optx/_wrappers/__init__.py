"""Links that act on the whole tree, or around other links. Each is in one file with its record."""
