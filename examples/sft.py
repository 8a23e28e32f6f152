"""Fine-tunes a chat model with TRL, to answer from Python's reference manual. One line of it is ours.

    torchrun --nproc-per-node 2 examples/sft.py

Started again, it goes on from its last checkpoint, with that line or without.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

from pir_opt import api

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
parser.add_argument("--layout", help='keys as for pir-plan, such as "tp=2"; the others are searched')
parser.add_argument("--plain", action="store_true", help="leave our line out")
parser.add_argument("--output", type=Path, default=Path("sft"))
given = parser.parse_args()

rows = []
for name, text in sorted(topics.items()):
    first_paragraph = text.split("\n\n")[1]
    rows.append({"prompt": f"What does Python's manual say on {name}?\n", "completion": first_paragraph})

has_gpu = torch.cuda.is_available()
config = SFTConfig(
    str(given.output),
    max_steps=6,
    save_steps=3,
    logging_steps=1,
    per_device_train_batch_size=2,
    max_length=96,
    bf16=has_gpu,
    use_cpu=not has_gpu,
    ddp_backend="nccl" if has_gpu else "gloo",
    disable_tqdm=True,
    report_to="none",
)
trainer = SFTTrainer(given.model, config, train_dataset=Dataset.from_list(rows))
if not given.plain:
    api.distribute_trainer(trainer, given.layout)

given.output.mkdir(exist_ok=True)
trainer.train(get_last_checkpoint(given.output))
trainer.save_model()
