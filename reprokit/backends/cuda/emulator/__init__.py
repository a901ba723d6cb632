"""Executing PTX on the CPU. It is evidence about the PTX, and none about ptxas, the driver or the hardware."""
