"""GPT-2 with its real weights, sharded by a plan, continuing a prompt on MPI ranks.

pip install '.[mpi,gpt2]'
python examples/gpt2.py --ranks 4 --prompt "The capital of France is"
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from pir_opt import api

FILES = ("config.json", "tokenizer.json", "model.safetensors")


def fetch(model):
    """The folder that holds the model's files."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import hf_hub_download

    try:
        paths = [hf_hub_download(model, file) for file in FILES]
    except Exception as error:
        hint = "check the name and the network, or give --model FOLDER"
        raise api.PirError(
            f"cannot download {model} from the Hugging Face hub: {type(error).__name__}", hint=hint
        ) from None
    return Path(paths[0]).parent


def read_weights(folder):
    """Mapped from the file, so that a rank reads only its own shards."""
    config, stored = json.loads((folder / "config.json").read_text()), api.load_arrays(folder / "model.safetensors")
    weights = {}
    for key in (key for key in stored if not key.endswith((".attn.bias", ".attn.masked_bias", "lm_head.weight"))):
        array = stored[key]
        weights[key.removeprefix("transformer.")] = (
            array.reshape(*array.shape[:-1], 3, config["n_head"], -1) if "c_attn" in key else array
        )
    return config, weights


def gpt2(config, weights, length):
    """The logits that follow `position`, for `length` tokens."""
    b = api.Builder()
    w = {name: b.parameter(name, array.shape, fill=0) for name, array in weights.items()}

    def norm(x, name):
        return b.layer_norm(x, w[f"{name}.weight"], w[f"{name}.bias"], config["layer_norm_epsilon"])

    def linear(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def attention(x, name):
        weight, bias = w[f"{name}.c_attn.weight"], w[f"{name}.c_attn.bias"]
        q, k, v = (x @ weight[:, i].swapaxes(0, 1) + bias[i, :, None] for i in range(3))
        scores = b.matmul(q, k, transpose_y=True) * q.shape[-1] ** -0.5
        mixed = b.softmax(scores + b.triu(b.full(shape=[length, length], value=-1e9), diagonal=1)) @ v
        return linear(mixed.swapaxes(0, 1).reshape(length, -1), f"{name}.c_proj")

    x = (
        w["wte.weight"][b.input("tokens", [length], dtype="int64")]
        + w["wpe.weight"][b.arange(0, length, 1, dtype="int64")]
    )
    for i in range(config["n_layer"]):
        x = x + attention(norm(x, f"h.{i}.ln_1"), f"h.{i}.attn")
        x = x + linear(b.gelu(linear(norm(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc"), approximate=True), f"h.{i}.mlp.c_proj")
    b.output("logits", w["wte.weight"] @ norm(x, "ln_f")[b.input("position", [], dtype="int64")])
    return b.build()


def sharded(module, ranks):
    with tempfile.TemporaryDirectory() as folder:
        plan = Path(folder, "gpt2.toml")
        plan.write_text(Path(__file__).with_name("gpt2.toml").read_text().replace("mp = 2", f"mp = {ranks}"))
        return api.transform(module, api.ShardByPlan(plan=plan), api.DistToDense())


def next_logits(module, weights, tokens, length, **options):
    feeds = {"tokens": np.array([tokens + [0] * (length - len(tokens))]), "position": np.array([len(tokens) - 1])}
    return api.run(module, weights, feeds, variables=False, **options)


def generate(folder, prompt, count):
    """Every MPI process runs this. Each gets the logits, so all pick the same token."""
    from mpi4py.MPI import COMM_WORLD as world
    from tokenizers import Tokenizer

    def say(text):
        print(text * (world.rank == 0), end="", flush=True)

    tokenizer, (config, weights) = Tokenizer.from_file(str(folder / "tokenizer.json")), read_weights(folder)
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From tokenizers 1.0 on.
    tokens = tokenizer.encode(prompt).ids or [config["bos_token_id"]]
    length = len(tokens) + count
    if length > config["n_positions"]:
        raise api.PirError(f"the prompt and its continuation exceed {config['n_positions']} tokens")
    module = sharded(gpt2(config, weights, length), world.size)
    say(shown := prompt)
    for _ in range(count):
        result = next_logits(module, weights, tokens, length, backend="mpi")
        tokens.append(int(result["logits"][0].argmax()))
        text = tokenizer.decode(tokens).rstrip("\ufffd")
        say(text[len(shown) :])
        shown = text
    total = sum(4 * array.size for array in weights.values())
    say(
        "\n\n"
        + "".join(
            f"rank {r} holds {n / 1e6:.1f} MB of weights ({n / total:.1%})\n" for r, n in result.parameter_bytes.items()
        )
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--ranks", type=int, choices=(2, 4), default=2)
    parser.add_argument("--prompt", default="A compiler for distributed training should")
    parser.add_argument("--tokens", type=int, choices=range(1, 1024), default=20, metavar="N", help="how many to add")
    parser.add_argument("--as-rank", action="store_true", help="this process was started by mpiexec")
    given = parser.parse_args()
    folder = fetch(given.model)
    for file in (file for file in FILES if not (folder / file).exists()):
        raise api.PirError(f"{folder} holds no {file}")
    if given.as_rank:
        return generate(folder, given.prompt, given.tokens)
    print(f"Starting {given.ranks} ranks.", file=sys.stderr)
    command, environment = api.mpi_command(
        given.ranks, [sys.executable, *sys.argv, "--model", str(folder), "--as-rank"]
    )
    return subprocess.run(command, env=environment).returncode


if __name__ == "__main__":
    try:
        sys.exit(main())
    except api.PirError as error:
        sys.exit(str(error))
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}\n  hint: pip install '.[mpi,gpt2]'")
