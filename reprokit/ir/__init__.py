"""Types, attributes, programs, env functions and structural equality. Knows no file format and no backend."""
