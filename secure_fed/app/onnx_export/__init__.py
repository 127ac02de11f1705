"""Write a model as ONNX: `inputs.py` prepares each kind of data, and `writer.py` does the rest."""
