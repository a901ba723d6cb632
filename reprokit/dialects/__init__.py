"""Source formats: reading, writing, and one lowering rule for each of their ops."""
