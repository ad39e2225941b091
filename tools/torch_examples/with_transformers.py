"""A tiny Llama of `transformers`, trained with its own plan of tensor parallelism."""

import os

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

torch.manual_seed(0)
folder = f"tiny-llama-{os.environ['RANK']}"
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 64}
AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=2, **sizes)).save_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto").train()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
for step in range(3):
    tokens = torch.randint(64, (2, 8)).to(model.device)
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if os.environ["RANK"] == "0":
        print(f"step {step} loss {loss.item():.6f}")
