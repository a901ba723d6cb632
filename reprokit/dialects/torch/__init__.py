"""PyTorch programs: ATen graphs in `.pt2` files, read and written without torch."""
