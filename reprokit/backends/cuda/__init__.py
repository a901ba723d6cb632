"""The `cuda` and `cuda-emulated` backends. They share the plan and the PTX, and differ only in the device."""
