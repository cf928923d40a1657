# It needs PyTorch, and the search for doctests would import it.
collect_ignore = ["write_fixtures.py"]
