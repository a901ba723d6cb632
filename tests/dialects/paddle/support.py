"""What the Paddle tests share."""

import reprokit as rk
from tests.support import FIXTURES

SPELLINGS = FIXTURES / "paddle-spellings"
MLP = FIXTURES / "paddle" / "mlp"


def load_case(name, source):
    folder = FIXTURES / "paddle" / name
    weights = [path for path in (folder / "params.npz", folder / "model.pdiparams") if path.exists()]
    return rk.load(folder / source, weights[0] if weights and source == "program.pir" else None)
