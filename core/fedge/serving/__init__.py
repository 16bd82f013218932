"""Running exported models, with onnxruntime and without torch."""
