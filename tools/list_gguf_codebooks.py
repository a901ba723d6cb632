"""Write the codebooks of GGUF's IQ formats, which the ONNX standard publishes, in the form that our rule reads.

python -m tools.list_gguf_codebooks
"""

import json
from pathlib import Path

import numpy as np
from onnx.reference.ops import op_dequantize_packed as standard

from reprokit.dialects.onnx.rules.packed import CODEBOOKS


def main():
    books = {}
    for name in standard.CODEBOOKS:
        grid = standard._grid(name)
        values, places = np.unique(grid, return_inverse=True)
        digits = "".join(map(str, places.reshape(-1)))
        books[name.removesuffix("_grid")] = {"width": grid.shape[1], "values": values.tolist(), "digits": digits}
    document = {
        "about": "Written by tools/list_gguf_codebooks.py. Each digit picks one of the values; rows follow each other.",
        "licence": Path(standard.__file__).with_name("GGML_LICENSE").read_text(),
        "codebooks": books,
    }
    CODEBOOKS.write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    main()
