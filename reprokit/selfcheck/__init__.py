"""`doctor --check`: programs that ship with reprokit, and the digests of the bits that every machine must give."""
