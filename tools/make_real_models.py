"""Fetch and export the pretrained models of the benchmarks, with realistic inputs.

    python -m tools.make_real_models FOLDER [NAME ...]

Each model becomes FOLDER/NAME/model.onnx and inputs.npz. Where PyTorch has the model, its float32 outputs are
expected.npz; piper and kokoro are published only as ONNX, and have none. With no name, all are made.

Needs the `onnx` extra, the packages in benchmarks/requirements.txt, the program espeak-ng, and access to Hugging Face.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxslim
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.transformers.onnx_model import OnnxModel
from onnxruntime.transformers.optimizer import optimize_model
from PIL import Image
from scipy.io import wavfile
from scipy.signal import resample_poly
from sklearn.datasets import load_sample_images

MODEL, INPUTS, EXPECTED = "model.onnx", "inputs.npz", "expected.npz"
SENTENCE = "The quick brown fox jumps over the lazy dog near the river bank."
IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
WHISPER_SAMPLE_RATE = 16_000
# Start of transcript, English, transcribe, no timestamps.
WHISPER_PROMPT = [50258, 50259, 50359, 50363]


def photograph(index=0, left=100):
    """A square of one of scikit-learn's two photographs, as an ImageNet model takes it."""
    whole = load_sample_images().images[index]
    square = Image.fromarray(whole[:, left : left + len(whole)]).resize((224, 224))
    normalized = (np.asarray(square, np.float32) / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION
    return np.ascontiguousarray(np.moveaxis(normalized, -1, 0)[None], np.float32)


def spoken_sentence(sample_rate):
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "sentence.wav")
        subprocess.run(["espeak-ng", "-s", "150", "-w", path, SENTENCE], check=True)
        recorded_rate, samples = wavfile.read(path)
    return resample_poly(samples / 2**15, sample_rate, recorded_rate).astype(np.float32)


def phonemes():
    return subprocess.check_output(["espeak-ng", "-q", "--ipa", "-v", "en-us", SENTENCE], encoding="utf-8").strip()


def published_json(repository, file):
    return json.loads(Path(hf_hub_download(repository, file)).read_text(encoding="utf-8"))


def save_tensors(path, tensors):
    np.savez(path, **{name: np.asarray(tensor) for name, tensor in tensors.items()})


class Exportable(torch.nn.Module):
    """Gives a model the positional tensors, in and out, that the exporter needs. `call` returns a tuple."""

    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *tensors):
        return self.call(self.model, *tensors)


def export(folder, model, call, feed, output_names):
    module, tensors = Exportable(model, call).eval(), tuple(map(torch.as_tensor, feed.values()))
    save_tensors(folder / INPUTS, feed)
    save_tensors(folder / EXPECTED, dict(zip(output_names, module(*tensors), strict=True)))
    names = {"input_names": list(feed), "output_names": output_names}
    torch.onnx.export(module, tensors, folder / MODEL, external_data=False, verbose=False, **names)


def export_image_model(folder, model, output):
    export(folder, model, lambda model, pixels: (model(pixels)[output],), {"pixel_values": photograph()}, [output])


def resnet50(folder):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    export_image_model(folder, model, "logits")


def dinov2(folder):
    export_image_model(folder, transformers.AutoModel.from_pretrained("facebook/dinov2-small"), "last_hidden_state")


def whisper(folder):
    """The encoder on the whole sentence, and the decoder on its first four words."""
    repository = "openai/whisper-tiny"
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(repository)
    audio = extractor(spoken_sentence(WHISPER_SAMPLE_RATE), sampling_rate=WHISPER_SAMPLE_RATE, return_tensors="np")
    words = transformers.AutoTokenizer.from_pretrained(repository)(" The quick brown fox", add_special_tokens=False)
    feed = {"input_features": audio.input_features, "decoder_input_ids": np.array([WHISPER_PROMPT + words.input_ids])}

    def transcribe(model, features, tokens):
        return (model(input_features=features, decoder_input_ids=tokens, use_cache=False).logits,)

    model = transformers.WhisperForConditionalGeneration.from_pretrained(repository)
    export(folder, model, transcribe, feed, ["logits"])


def cache_tensors(cache, prefix):
    return {
        f"{prefix}.{number}.{part}": tensor.contiguous()
        for number, layer in enumerate(cache.layers)
        for part, tensor in (("key", layer.keys), ("value", layer.values))
    }


def smollm2(folder):
    """The last token of a prompt, with the keys and values that the tokens before it left in the cache."""
    repository = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    prompt = tokenizer(f"{SENTENCE} The capital of France is", return_tensors="pt").input_ids
    filled = model(prompt[:, :-1], use_cache=True).past_key_values
    feed = {"input_ids": prompt[:, -1:], "attention_mask": torch.ones_like(prompt), **cache_tensors(filled, "past")}

    def decode(model, token, mask, *past):
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        step = model(input_ids=token, attention_mask=mask, past_key_values=cache, use_cache=True)
        return step.logits, *cache_tensors(step.past_key_values, "present").values()

    export(folder, model, decode, feed, ["logits", *cache_tensors(filled, "present")])


def minilm(folder):
    """Sentences of three lengths, so that the mask has padding to hide."""
    sentences = [
        SENTENCE,
        "How do I reset my password?",
        "Quarterly revenue rose by twelve percent, driven by strong demand for cloud services in Europe and Asia.",
    ]
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), folder / MODEL)
    original = "sentence-transformers/all-MiniLM-L6-v2"
    feed = transformers.AutoTokenizer.from_pretrained(original)(sentences, padding=True, return_tensors="pt")
    hidden = transformers.AutoModel.from_pretrained(original)(**feed).last_hidden_state
    save_tensors(folder / INPUTS, feed)
    save_tensors(folder / EXPECTED, {"last_hidden_state": hidden})


def piper(folder):
    """Its first and last scales multiply random numbers. They are zero, so that two runtimes can agree."""
    repository, voice = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copyfile(hf_hub_download(repository, voice), folder / MODEL)
    codes = published_json(repository, f"{voice}.json")["phoneme_id_map"]
    # A voice is trained on "^", then the phonemes, each followed by the padding "_", then "$".
    padded = "_".join(["^", *(phoneme for phoneme in phonemes() if phoneme in codes), "$"])
    tokens = [codes[symbol][0] for symbol in padded]
    save_tensors(folder / INPUTS, {"input": [tokens], "input_lengths": [len(tokens)], "scales": np.float32([0, 1, 0])})


def kokoro(folder):
    """Its style is random, which makes it amplify rounding without bound: a hard case for any verdict."""
    repository = "onnx-community/Kokoro-82M-v1.0-ONNX"
    shutil.copyfile(hf_hub_download(repository, "onnx/model.onnx"), folder / MODEL)
    codes = published_json(repository, "tokenizer.json")["model"]["vocab"]
    tokens = [0, *(codes[phoneme] for phoneme in phonemes()[:34] if phoneme in codes), 0]
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    save_tensors(folder / INPUTS, {"input_ids": [tokens], "style": style, "speed": np.float32([1])})


def derive_from(parent, folder):
    """Copies the parent's inputs and outputs, and returns its model's path. The parent is made if it is missing."""
    source = folder.with_name(parent)
    if not all((source / file).exists() for file in (MODEL, INPUTS, EXPECTED)):
        make(source)
    for file in (INPUTS, EXPECTED):
        shutil.copyfile(source / file, folder / file)
    return source / MODEL


def minilm_fp16(folder):
    model = OnnxModel(onnx.load(derive_from("minilm", folder)))
    model.convert_float_to_float16(keep_io_types=True, use_symbolic_shape_infer=False)
    model.save_model_to_file(str(folder / MODEL))


def minilm_int8(folder):
    source = derive_from("minilm", folder)
    quantization.quantize_dynamic(source, folder / MODEL, weight_type=quantization.QuantType.QInt8)


def minilm_slim(folder):
    onnxslim.slim(str(derive_from("minilm", folder)), str(folder / MODEL))


def minilm_opt(folder):
    model = optimize_model(str(derive_from("minilm", folder)), "bert", num_heads=12, hidden_size=384)
    model.save_model_to_file(str(folder / MODEL))


class CalibrationPhotographs(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = ({"pixel_values": photograph(index, left)} for index in (0, 1) for left in (20, 100, 180))

    def get_next(self):
        return next(self.feeds, None)


def resnet50_qdq(folder):
    source, form = derive_from("resnet50", folder), quantization.QuantFormat.QDQ
    quantization.quantize_static(source, folder / MODEL, CalibrationPhotographs(), quant_format=form, per_channel=True)


MAKERS = {
    maker.__name__: maker
    for maker in (
        *(minilm, resnet50, dinov2, whisper, smollm2, piper, kokoro),
        *(minilm_fp16, minilm_int8, minilm_slim, minilm_opt, resnet50_qdq),
    )
}


def make(folder):
    folder.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        MAKERS[folder.name](folder)
    print(f"Wrote {folder}.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MAKERS))
    settings = parser.parse_args()
    if unknown := [name for name in settings.names if name not in MAKERS]:
        parser.error(f"there is no model {unknown[0]!r}. There are: {', '.join(MAKERS)}.")
    for name in settings.names or MAKERS:
        make(settings.folder / name)


if __name__ == "__main__":
    main()
