"""The CPU time of a proof over that of the compile, for a 405B Llama on 8,192 ranks: python proof_speed.py [LAYERS]"""

import resource
import sys
import time

from common import ROOT

from pir_opt import api

sys.path.insert(0, str(ROOT / "examples"))

from llama import Size, llama

if __name__ == "__main__":
    layers = int(sys.argv[1]) if sys.argv[1:] else 126
    size = Size(layers, 16384, 128, 8, 53248, 128256)
    model = llama(size, 64, 8192, dp=64, tp=8, pp=min(16, layers), sp=True, dtype="bfloat16")
    began = time.process_time()
    step = api.transform(model, "backward,optimizer{kind=adamw clip=1}")
    passes = "recompute,zero{stage=1},pipeline{schedule=1f1b micro-batches=32},optimize-collectives,dist-to-dense"
    lowered = api.transform(step, passes)
    compiled = time.process_time()
    print(api.check(step, lowered, prove=True))
    compiling, proving = compiled - began, time.process_time() - compiled
    print(f"compile {compiling:.1f} s, proof {proving:.1f} s: {proving / compiling:.2f} of the compile")
    print(f"peak memory of both: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")
