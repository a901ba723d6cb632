from reprokit.ir.builder import Builder
from reprokit.ir.types import tensor_type
from reprokit.plan.executor import Executable
from reprokit.backends import get_backend
import reprokit.ops
def compile(p,backend='cpu',threads=None): return Executable(p,get_backend(backend,threads))
