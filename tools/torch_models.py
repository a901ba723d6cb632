"""Record PyTorch models, hold our outputs to eager mode's, and replay the bundles where torch cannot be imported.

    python -m tools.torch_models FOLDER [NAME ...]

The small models have random weights, and replay on three backends. `dinov2` and `smollm2` are pretrained, come from
Hugging Face, and run only when they are named. Needs torch and transformers.
"""

import subprocess
import sys
import warnings
from pathlib import Path

import torch
import transformers as library
from torch.utils import _pytree as pytree

import reprokit as rk

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from reprokit.cli import main; main()"
ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}


def tokens(length=8):
    return torch.randint(3, 100, (2, length))


def padded():
    return {"input_ids": tokens(), "attention_mask": torch.tensor([[1] * 8, [1] * 5 + [0] * 3])}


def image():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def bert():
    return library.BertModel(library.BertConfig(vocab_size=100, **ENCODER)), padded()


def gpt2():
    config = library.GPT2Config(vocab_size=100, n_embd=32, n_layer=2, n_head=4, use_cache=False)
    return library.GPT2LMHeadModel(config), padded()


def llama():
    config = library.LlamaConfig(vocab_size=100, num_key_value_heads=2, use_cache=False, **ENCODER)
    return library.LlamaForCausalLM(config), padded()


def t5():
    config = library.T5Config(vocab_size=100, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, use_cache=False)
    return library.T5ForConditionalGeneration(config), padded() | {"decoder_input_ids": tokens(5)}


def vit():
    return library.ViTModel(library.ViTConfig(image_size=32, patch_size=8, **ENCODER)), image()


def whisper():
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 64}
    sides = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = library.WhisperConfig(
        vocab_size=100, d_model=32, num_mel_bins=8, max_source_positions=16, pad_token_id=0, use_cache=False, **sides
    )
    inputs = {"input_features": torch.randn(2, 8, 32), "decoder_input_ids": tokens(5)}
    return library.WhisperForConditionalGeneration(config), inputs


def resnet():
    config = library.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2])
    return library.ResNetForImageClassification(config), image()


def convnext():
    config = library.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 2], layer_scale_init_value=0.5)
    return library.ConvNextForImageClassification(config), image()


def with_backward(make):
    """One graph from the inputs and the parameters to the first output and the parameters' gradients."""

    def joint():
        model, inputs = make()
        parameters = dict(model.eval().named_parameters())

        def step(weights, given):
            output = torch.func.functional_call(model, weights, (), given)[0]
            loss = output.tanh().square().mean()
            return output, torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)

        return step, (parameters, inputs)

    return joint


def dinov2():
    from tools.make_real_models import photograph

    return library.AutoModel.from_pretrained("facebook/dinov2-small"), {"pixel_values": torch.from_numpy(photograph())}


def smollm2():
    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", "The quick brown fox jumps. The capital of France is"
    model = library.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    return model, {"input_ids": library.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids}


SMALL = {make.__name__: make for make in (bert, gpt2, llama, t5, vit, whisper, resnet, convnext)}
SMALL |= {f"{make.__name__}_backward": with_backward(make) for make in (bert, llama, resnet)}
PRETRAINED = {"dinov2": dinov2, "smollm2": smollm2}


def check(name, folder):
    """Whether the model matches eager mode, and its bundle replays."""
    torch.manual_seed(0)
    model, inputs = (SMALL | PRETRAINED)[name]()
    outputs = model(*inputs) if isinstance(inputs, tuple) else model.eval()(**inputs)
    expected, path = tuple(pytree.tree_leaves(outputs)), folder / f"{name}.repro.zip"
    recording = rk.record(model, inputs, path, expect=expected)
    counts = recording.bundle.program.op_counts()
    print(f"{name}: {counts.total()} ops of {len(counts)} kinds", *recording.notes, sep="\n  ", flush=True)
    backends = ["cpu", "reference", "cuda-emulated"] if name in SMALL else ["cpu"]
    command = [sys.executable, "-c", WITHOUT_TORCH, "replay", path, *(f"--backend={own}" for own in backends)]
    return subprocess.run(command).returncode == 0 and not recording.findings


def main():
    # Every op must run as it is, with no decomposition by torch.
    warnings.simplefilter("error", rk.ReadingWarning)
    library.logging.set_verbosity_error()
    folder, names = Path(sys.argv[1]), sys.argv[2:] or SMALL
    folder.mkdir(parents=True, exist_ok=True)
    if failed := [name for name in names if not check(name, folder)]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
