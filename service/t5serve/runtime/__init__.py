"""The runtime: a bundle on disk, and the onnxruntime session that runs it. Internal."""

import os

# onnxruntime reports usage unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
