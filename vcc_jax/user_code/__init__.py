"""Users' own Python: running a config file together with the neighbours that it imports."""
