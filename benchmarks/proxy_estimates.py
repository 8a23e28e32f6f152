"""Estimates from a proxy model over those of whole programs, for random layouts: python proxy_estimates.py [COUNT]"""

import random
import sys
import warnings

from pir_opt import api
from pir_opt.formats.decoder_config import decoder_config
from pir_opt.planning.search.candidates import candidates
from pir_opt.planning.search.decoder import DecoderModel
from pir_opt.planning.search.estimate import estimate_of
from pir_opt.planning.search.estimator import Estimator
from pir_opt.transforms.layout.keys import ParallelLayout
from pir_opt.transforms.layout.passes import Recipe

LLAMA = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8}
CONFIGS = [
    LLAMA,
    LLAMA | {"model_type": "mixtral", "vocab_size": 32000},
    LLAMA | {"model_type": "qwen3", "hidden_size": 1024, "intermediate_size": 3072, "tie_word_embeddings": True},
    {"model_type": "gpt2", "n_embd": 2048, "n_head": 16},
]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rng, errors = random.Random(0), []
    for _ in range(int(sys.argv[1]) if sys.argv[1:] else 60):
        config, batch = rng.choice(CONFIGS) | {"num_hidden_layers": 16}, rng.choice([16, 64, 128])
        model = DecoderModel(decoder_config(config), 2048, ParallelLayout())
        estimator = Estimator(model, api.Cluster.load("h100"), batch, ParallelLayout(), Recipe())
        layouts = candidates(estimator, rng.choice([8, 16, 64]), {})
        layout = rng.choice([one for one in layouts if one.pp <= 8 and one.cp <= 2 and one.micro_batch <= 4])
        whole = estimate_of(estimator.compile(layout).ranks, estimator.cluster)
        ratios = [ours / theirs for ours, theirs in zip(estimator.estimate(layout)[:2], whole)]
        errors.append([abs(one - 1) for one in ratios])
        print(f"{ratios[0]:.3f} {ratios[1]:.3f} {config['model_type']}, batch {batch}: {layout}", flush=True)
    for name, own in zip(("time", "memory"), zip(*errors)):
        print(f"{name}: {sum(error <= 0.03 for error in own)} of {len(own)} within 3%, largest error {max(own):.1%}")
