"""How the time to read printed PIR grows with its length: python -m benchmarks.parsing"""

import time

from benchmarks.timing import milliseconds, print_header, print_row
from reprokit.dialects.paddle.text import parse_text

TYPE = "tensor<-1x64xf32>"
COUNTS = (2_500, 5_000, 10_000, 20_000, 40_000)


def chain_text(count):
    """An input, then `full` and `scale` in turn with constants that all differ, as Paddle 3.x prints them."""
    lines = [f'(%0) = "pd_op.data" () {{dtype:float32,name:"x",place:Place(cpu),shape:[-1,64]}} : () -> {TYPE}']
    for n in range(1, count, 2):
        lines += [
            f'(%{n}) = "pd_op.full" () {{dtype:float32,place:Place(cpu),shape:[1],stop_gradient:[true],value:{n}}}'
            " : () -> tensor<1xf32>",
            f'(%{n + 1}) = "pd_op.scale" (%{n - 1}, %{n}) {{bias:0.5,bias_after_scale:true,stop_gradient:[false]}}'
            f" : ({TYPE}, tensor<1xf32>) -> {TYPE}",
        ]
    lines.append(f'() = "builtin.shadow_output" (%{count}) {{output_name:"y"}} : ({TYPE}) ->')
    return "{\n    " + "\n    ".join(lines) + "\n}\n"


def processor_seconds(text):
    start = time.process_time()
    parse_text(text)
    return time.process_time() - start


if __name__ == "__main__":
    print_header("Ops", "CPU time (ms)", "For each op (µs)")
    for count in COUNTS:
        seconds = min(processor_seconds(chain_text(count)) for _ in range(3))
        print_row(f"{count:,}", milliseconds(seconds), f"{seconds / count * 1e6:.0f}")
