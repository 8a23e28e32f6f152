"""Fine-tunes a pretrained model on two ranks, stops at a checkpoint, and goes on under another layout.

    torchrun --nproc-per-node 2 examples/fine_tune.py

It needs `transformers`, and downloads DistilGPT-2. At the end, plain PyTorch repeats the run on one device.
"""

import argparse
import runpy
import tempfile
from pathlib import Path

import huggingface_hub
import torch
import torch.distributed as dist
import transformers

from pir_opt import api

RATE, STEPS = 1e-4, 6
DATA_PARALLEL = {"input_ids": "shard(0)", "labels": "shard(0)"}
TENSOR_PARALLEL = {"*.c_attn.*": "colwise", "*.c_fc.*": "colwise", "*.c_proj.*": "rowwise", "*.wte.weight": "rowwise"}


def compiled(module, tensors, *passes):
    """Each rank writes the same program, and starts its own part."""
    with tempfile.TemporaryDirectory() as folder:
        plan = Path(folder, "plan.toml")
        plan.write_text(
            "[mesh]\nx = 2\n[tensors]\n" + "".join(f'"{name}" = ["{how}"]\n' for name, how in tensors.items())
        )
        step = api.transform(module, api.ShardByPlan(plan=plan), api.Backward(), api.Optimizer(lr=RATE, clip=1.0))
        api.export_torch(api.transform(step, *passes, api.OptimizeCollectives(), api.Overlap()), f"{folder}/ranks")
        return runpy.run_path(f"{folder}/ranks/train.py")["program_class"]()()


def plain_losses(model, batches):
    optimizer, losses = torch.optim.AdamW(model.parameters(), RATE), []
    for ids in batches:
        optimizer.zero_grad()
        losses.append(model(input_ids=ids, labels=ids).loss)
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return [loss.item() for loss in losses]


def main(name, checkpoints):
    folder = huggingface_hub.snapshot_download(name, allow_patterns=["model.safetensors", "*.json", "merges.txt"])
    # Without dropout, two runs can be compared.
    config = transformers.AutoConfig.from_pretrained(folder, use_cache=False, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        Path(__file__).with_suffix(".txt").read_text()
    ).input_ids
    batches = [torch.tensor(tokens[:192]).view(3, 2, 32)[step % 3] for step in range(STEPS)]
    with torch.device("meta"):
        empty, ids = transformers.AutoModelForCausalLM.from_config(config).train(), torch.zeros(2, 32, dtype=torch.long)
    module, _ = api.from_torch(empty, {"input_ids": ids, "labels": ids})

    def train(program, part):
        return [program.step({"input_ids": ids[None], "labels": ids[None]})["loss"].item() for ids in part]

    program = compiled(module, DATA_PARALLEL, api.Zero(stage=3))
    program.load_safetensors(folder)
    losses = train(program, batches[: STEPS // 2])
    program.save(checkpoints)

    program = compiled(module, TENSOR_PARALLEL)
    program.resume(checkpoints)
    losses += train(program, batches[program.done :])

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, config=config) if dist.get_rank() == 0 else None
    expected = plain_losses(model.train(), batches) if model else losses
    program.copy_to(model)
    if model:
        for step, pair in enumerate(zip(losses, expected), 1):
            print("step {}: {:.4f}, and in plain PyTorch {:.4f}".format(step, *pair))
        torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)
        print(f"the model that has the trained weights back: {model(batches[0], labels=batches[0]).loss.item():.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on the hub")
    parser.add_argument("--checkpoints", default="checkpoints", help="a folder that both ranks see")
    given = parser.parse_args()
    dist.init_process_group("gloo")
    main(given.model, given.checkpoints)
    dist.barrier()
    dist.destroy_process_group()
