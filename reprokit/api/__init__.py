"""The public functions that span layers, and those that the command line shares with them."""
