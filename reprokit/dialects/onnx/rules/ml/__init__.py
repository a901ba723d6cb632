"""The domain `ai.onnx.ml`, to which scikit-learn, LightGBM and XGBoost export. Importing this registers its rules.

The standard describes these ops loosely. Where it is silent, they do what ONNX Runtime does, because converters are
written against that.
"""

from reprokit.dialects.onnx.rules.ml import encoders, linear, maps, preprocessing, support_vectors, trees

__all__ = ["encoders", "linear", "maps", "preprocessing", "support_vectors", "trees"]
