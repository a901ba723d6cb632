"""Finding the op at fault, shrinking a failing program, and hunting for new failures."""
