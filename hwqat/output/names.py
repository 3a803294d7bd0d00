"""The names of what a run writes in its output folder."""

FOR_RUNTIMES = ("model.gguf", "mmproj.gguf", "Modelfile", "vllm", "mlx", "model.pte")
RESULTS = ("model", "adapter", *FOR_RUNTIMES, "report.html", "report.json")
LOGS = ("config.yaml", "metrics.jsonl", "profile", "tensorboard")
LOCK = ".lock"
