"""Running exported models, with onnxruntime and without torch."""

import os

# onnxruntime reads this as it is imported, which every file here does after this one.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
