"""Export the README's model, which ONNX Runtime 1.32 gets wrong, into fixtures/pooling/. Needs torch and onnxscript."""

from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

FOLDER = Path(__file__).parent.parent / "fixtures" / "pooling"


class Classifier(nn.Module):
    """A transformer layer, whose tokens are then averaged with learned weights."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, dropout=0)
        self.query, self.head = nn.Parameter(torch.randn(16)), nn.Linear(16, 3)

    def forward(self, tokens):
        hidden = self.encoder(tokens)
        return self.head(hidden.T @ (hidden @ self.query / 4).softmax(0))


if __name__ == "__main__":
    torch.manual_seed(0)
    FOLDER.mkdir(exist_ok=True)
    model, tokens, path = Classifier().eval(), torch.randn(12, 16), FOLDER / "model.onnx"
    torch.onnx.export(model, (tokens,), path, output_names=["logits"], external_data=False, verbose=False)
    saved = onnx.load(path)
    # Stack traces name the files of the machine that exported the model.
    for node in saved.graph.node:
        del node.metadata_props[:]
    onnx.save(saved, path)
    np.savez_compressed(FOLDER / "inputs.npz", tokens=tokens.numpy())
    np.savez_compressed(FOLDER / "expected.npz", logits=model(tokens).detach().numpy())
