"""One module for each command: the documented Python functions, which only orchestrate the other packages."""
