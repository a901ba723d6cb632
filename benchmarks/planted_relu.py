"""Importing this makes Inductor's C++ add one to what a ReLU gives. It is the switch that PyTorch's own tests use."""

import torch._inductor.config

torch._inductor.config.cpp.inject_relu_bug_TESTING_ONLY = "accuracy"
