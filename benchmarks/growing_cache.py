"""A decoder of GPT-2's sizes whose cache grows by a token in each call, beside ONNX Runtime. Compiling is included.

python -m benchmarks.growing_cache [--tokens N] [--threads N]
"""

import argparse
import os
import tempfile

import onnxruntime

import reprokit as rk
from benchmarks import workloads
from benchmarks.sweep import assert_close
from benchmarks.timing import milliseconds, print_header, print_row, timed
from reprokit.dialects.onnx.reader import from_model


def decode(run, feed, tokens):
    """The last outputs, and the time of each call."""
    (token, *caches), seconds = feed, []
    for _ in range(tokens):
        took, outputs = timed(lambda feed=feed: run(feed))
        feed = {token: feed[token], **dict(zip(caches, outputs[1:], strict=True))}
        seconds.append(took)
    return outputs, seconds


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    model, feed = workloads.decoder(1, 1)
    model.graph.ClearField("value_info")
    for cache in (*model.graph.input[1:], *model.graph.output[1:]):
        cache.type.tensor_type.shape.dim[2].ClearField("dim_value")
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])
    with tempfile.TemporaryDirectory() as os.environ["REPROKIT_CACHE_DIR"]:
        run = rk.compile(from_model(model), threads=options.threads)
        got, ours = decode(lambda feed: list(run(feed).values()), feed, options.tokens)
    wanted, theirs = decode(lambda feed: session.run(None, feed), feed, options.tokens)
    assert_close(got, wanted)
    print_header("Calls", "ms", "ONNX Runtime: ms", "ratio")
    for name, part in ((f"All {options.tokens}", slice(None)), ("The last", slice(-1, None))):
        own, other = sum(ours[part]), sum(theirs[part])
        print_row(name, milliseconds(own), milliseconds(other), f"{other / own:.2f}")


if __name__ == "__main__":
    main()
