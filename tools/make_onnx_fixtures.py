"""Export small, seeded models into fixtures/onnx/ with both of PyTorch's exporters.

Needs torch, transformers and onnxscript.
The expected outputs are PyTorch's. Those of the quantized models are ONNX Runtime's, whose tool quantizes them.
"""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from torch import nn
from torch.nn import functional

FOLDER = Path(__file__).parent.parent / "fixtures" / "onnx"


class DecoderWithCache(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
        self.model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=20, num_hidden_layers=1, initializer_range=0.3, **sizes)
        )

    def forward(self, ids, keys, values):
        cache = transformers.DynamicCache()
        cache.update(keys, values, 0)
        length = keys.shape[2] + ids.shape[1]
        positions = torch.arange(length)[keys.shape[2] :]
        mask = torch.where(torch.arange(length) <= positions[:, None], 0.0, -1e9)[None, None]
        logits = self.model(ids, attention_mask=mask, position_ids=positions[None], past_key_values=cache).logits
        return logits, cache.layers[0].keys, cache.layers[0].values

    def feed(self, size):
        return {
            "ids": torch.randint(20, (size, 2)),
            "keys": torch.randn(size, 2, 5, 4),
            "values": torch.randn(size, 2, 5, 4),
        }


class EncoderDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2}
        self.model = transformers.T5ForConditionalGeneration(
            transformers.T5Config(vocab_size=20, feed_forward_proj="gated-gelu", **sizes)
        )

    def forward(self, source, target):
        mask = torch.where(torch.ones(4, 4).tril() > 0, 0.0, -1e9)[None, None]
        masks = {"attention_mask": torch.zeros(1, 1, 1, 11), "decoder_attention_mask": mask}
        return self.model(source, decoder_input_ids=target, use_cache=False, **masks).logits

    def feed(self, size):
        return {"source": torch.randint(20, (size, 11)), "target": torch.randint(20, (size, 4))}


class Depthwise(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Hardswish())
        self.expand = nn.Sequential(nn.Conv2d(8, 24, 1), nn.ReLU6(), nn.Conv2d(24, 24, 5, 1, 2, groups=24), nn.SiLU())
        self.excite = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(24, 6, 1), nn.ReLU(), nn.Conv2d(6, 24, 1), nn.Hardsigmoid()
        )
        self.project, self.head = nn.Conv2d(24, 8, 1), nn.Linear(8, 10)

    def forward(self, image):
        x = self.stem(image)
        y = self.expand(x)
        return self.head((x + self.project(y * self.excite(y))).mean((2, 3)))

    def feed(self, size):
        return {"image": torch.randn(size, 3, 15, 18)}


class Segmentation(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 8), nn.LeakyReLU()
        )
        self.second = nn.Sequential(
            nn.MaxPool2d(2),
            nn.Conv2d(8, 12, 3, padding=2, dilation=2),
            nn.InstanceNorm2d(12, affine=True),
            nn.PReLU(12),
        )
        self.up, self.head = nn.ConvTranspose2d(12, 4, 4, 2, 1), nn.Conv2d(24, 3, 1)

    def forward(self, image):
        fine = self.first(image)
        coarse = self.second(fine)
        joined = torch.cat([fine, self.up(coarse), functional.interpolate(coarse, scale_factor=2.0)], 1)
        scores = functional.interpolate(self.head(joined), (17, 13), mode="bilinear")
        return scores.softmax(1), scores.argmax(1)

    def feed(self, size):
        return {"image": torch.randn(size, 3, 12, 10)}


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        front = {
            "conv_dim": (8, 8),
            "conv_stride": (5, 2),
            "conv_kernel": (10, 3),
            "num_conv_pos_embeddings": 8,
            "num_conv_pos_embedding_groups": 2,
        }
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
        self.model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(initializer_range=0.3, **front, **sizes))
        self.recurrent = nn.GRU(16, 6, bidirectional=True, batch_first=True)

    def forward(self, wave):
        return self.recurrent(self.model(wave).last_hidden_state)[0].log_softmax(-1)

    def feed(self, size):
        return {"wave": torch.randn(size, 120)}


class Quantized(Depthwise):
    pass


def export(name, model, dynamo):
    folder, example = FOLDER / f"{name}_{'dynamo' if dynamo else 'torchscript'}", model.feed(2)
    folder.mkdir(exist_ok=True)
    path, batch = folder / "model.onnx", torch.export.Dim("batch")
    shapes = (
        {"dynamic_shapes": {key: {0: batch} for key in example}, "external_data": False}
        if dynamo
        else {"dynamic_axes": {key: {0: "batch"} for key in example}}
    )
    torch.onnx.export(
        model, tuple(example.values()), path, input_names=list(example), dynamo=dynamo, verbose=False, **shapes
    )
    saved = onnx.load(path)
    # Stack traces name the files of the machine that exported the model.
    for node in saved.graph.node:
        del node.metadata_props[:]
    onnx.save(saved, path)
    if isinstance(model, Quantized):
        del saved.graph.value_info[:]
        quantize_dynamic(saved, path, weight_type=onnxruntime.quantization.QuantType.QUInt8)
    for suffix, size in (("", 2), ("_2", 3)):
        feed = model.feed(size)
        arrays = {key: value.numpy() for key, value in feed.items()}
        outputs = (
            onnxruntime.InferenceSession(path).run(None, arrays) if isinstance(model, Quantized) else model(**feed)
        )
        np.savez_compressed(folder / f"inputs{suffix}.npz", **arrays)
        np.savez_compressed(
            folder / f"expected{suffix}.npz", *(outputs if isinstance(outputs, tuple | list) else [outputs])
        )


if __name__ == "__main__":
    models = {
        "llama_cache": DecoderWithCache,
        "t5": EncoderDecoder,
        "depthwise": Depthwise,
        "segmentation": Segmentation,
        "speech": Speech,
        "quantized": Quantized,
    }
    for name, make in models.items():
        for dynamo in (False, True):
            torch.manual_seed(0)
            with torch.no_grad():
                export(name, make().eval(), dynamo)
