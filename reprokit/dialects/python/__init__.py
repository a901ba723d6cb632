"""Programs as Python code, in the form of Paddle's pir-to-py-code converter."""
