"""What the generators of all dialects share: random draws, a growing graph, and the way from a seed to a program."""
