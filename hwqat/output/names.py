"""The names of what a run writes in its output folder."""

CARD = "README.md"
LICENCES = "licen[cs]e*", "notice*", "copying*", "use_policy*"  # patterns, in lower case
PUBLISH = "publish"
FOR_RUNTIMES = ("model.gguf", "mmproj.gguf", "Modelfile", "vllm", "mlx", "model.pte")
RESULTS = ("model", "adapter", *FOR_RUNTIMES, PUBLISH, "report.html", "report.json")
LOGS = ("config.yaml", "metrics.jsonl", "profile", "tensorboard")
LOCK = ".lock"
