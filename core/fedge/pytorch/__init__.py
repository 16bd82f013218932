"""The worker of a job whose model is a torch module: its runner, its weights as files, and its ONNX export."""
