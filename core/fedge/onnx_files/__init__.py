"""ONNX files: packing, opening, verifying and quantising them, with no torch."""

import os

# onnxruntime reads this as it is imported, which every file here does after this one.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
