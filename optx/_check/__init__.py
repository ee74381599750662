"""`python -m optx`. It uses only public names, and the library never imports it."""
