"""Rules: arithmetic on one array, lifted to a whole tree."""
