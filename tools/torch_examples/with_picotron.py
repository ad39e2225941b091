"""Checks picotron's own train.py on a tiny Llama, under each kind of parallelism.

    python tools/torch_examples/with_picotron.py CHECKOUT

Its data, its tokenizer and its logger are stand-ins, and FlashAttention is turned off.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
from safetensors.torch import save_file

from simparallel.cli import main as simparallel

LAYOUTS = ("dp=2", "tp=2", "pp=2", "cp=2", "dp=2 cp=2", "dp=2 tp=2")
LENGTH, WIDTH, WORDS, LAYERS = 16, 32, 64, 2


class Dataset(list[Any]):
    column_names = ()

    def map(self, *_: Any, **__: Any) -> Dataset:
        return self


def stand_in() -> None:
    absent = (
        "wandb datasets transformers huggingface_hub flash_attn flash_attn.flash_attn_interface"
    )
    for name in (*absent.split(), "flash_attn.layers.rotary", "flash_attn.ops.triton.layer_norm"):
        sys.modules[name] = MagicMock()
    rows = torch.randint(WORDS, (64, LENGTH + 1)).tolist()
    sys.modules["datasets"].load_dataset.return_value = Dataset({"input_ids": x} for x in rows)
    sys.modules["transformers"].AutoTokenizer.from_pretrained.return_value = None
    sys.modules["transformers"].AutoConfig.from_pretrained.return_value = SimpleNamespace(
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        vocab_size=WORDS,
        rms_norm_eps=1e-5,
        rope_theta=1e4,
    )
    Path("hf_model/tiny").mkdir(parents=True)
    Path("hf_model/tiny/config.json").touch()
    Path("hf_model_safetensors").mkdir()
    tensors = {"model.embed_tokens.weight": (WORDS, WIDTH), "model.norm.weight": (WIDTH,)}
    for layer in range(LAYERS):
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"model.layers.{layer}.{name}.weight"] = (WIDTH,)
        for name in (*[f"self_attn.{x}" for x in "qkvo"], "mlp.up", "mlp.gate", "mlp.down"):
            tensors[f"model.layers.{layer}.{name}_proj.weight"] = (WIDTH, WIDTH)
    weights = {name: torch.randn(shape) for name, shape in tensors.items()}
    save_file(weights, "hf_model_safetensors/model.safetensors")


def configure(checkout: Path, name: str, ways: dict[str, int]) -> str:
    config = json.loads((checkout / "template" / "base_config.json").read_text())
    config["distributed"] |= {f"{kind}_size": count for kind, count in ways.items()}
    config["model"] |= {"name": "tiny", "num_hidden_layers": LAYERS}
    config["model"] |= {"num_attention_heads": 4, "num_key_value_heads": 4}
    config["training"] |= {"seq_length": LENGTH, "micro_batch_size": 2, "num_samples": None}
    config["training"] |= {"gradient_accumulation_steps": 3, "total_train_steps": 2}
    config["environment"] |= {"FLASH_ATTEN": "0", "HF_TOKEN": "none"}
    Path(name).write_text(json.dumps(config))
    return name


def main() -> None:
    checkout = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        stand_in()
        twin = ["--twin-args", f"--config {configure(checkout, 'twin.json', {})}"]
        for layout in sys.argv[2:] or LAYOUTS:
            ways = {word[:2]: int(word[3:]) for word in layout.split()}
            script = [str(checkout / "train.py"), "--config", configure(checkout, "a.json", ways)]
            print(f"== {layout}", flush=True)
            simparallel(["run", "--ranks", str(2 ** len(ways)), *twin, *script])


if __name__ == "__main__":
    main()
