"""Spellings of saveable objects: JSON, msgpack, printed text, and TVM's JSON."""
