"""Write the files that later releases must keep reading, with the installed hwqat.

python tests/frozen/freeze.py tests/frozen/NEW_FOLDER

Add a folder when a format's version rises. Never write a released one again.
"""

import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from hwqat.testing import make_assets, make_model
from hwqat_conformance.processes import complete

DATA = "data.train=text.txt data.eval=text.txt data.max_seq_len=16 data.max_eval_tokens=32"
COMMON = f"--device=cpu model=input dtype=fp32 {DATA}"

if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    os.environ["CXX"] = "none"
    with TemporaryDirectory() as scratch:
        Path("text.txt").write_text(Path(make_assets(Path(scratch)).text).read_text()[:1000])
    make_model(Path("input"), hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    full = "output_dir=full train.steps=4 train.save_every=2 optimizer.name=adamw-8bit optimizer.lr=0.01"
    complete(f"run full {COMMON} {full}".split(), ranks=2)
    complete(f"run qat {COMMON} output_dir=qat train.steps=1 train.save_every=0 quant.init=rtn".split())
    for name in "full/checkpoints/step_4", "full/model", "qat/.baseline":
        shutil.rmtree(name)
    for path in Path("full/report.json"), Path("qat/metrics.jsonl"), *Path().glob("*/.lock"):
        path.unlink()
