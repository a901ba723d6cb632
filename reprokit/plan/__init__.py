"""From a program and concrete shapes to a list of kernel launches."""
