"""Transformers' Llama, built from a config and trained on random tokens. Start it as by torchrun.

After three steps, rank 0 writes the allocator's peak to the file given with --peak.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import accel

# Layers, width, the MLP's width, heads, key and value heads, vocabulary, and the length of a row.
SIZES = {
    "8B": (32, 4096, 14336, 32, 8, 128256, 8192),
    "70B": (80, 8192, 28672, 64, 8, 128256, 8192),
    "20M": (4, 512, 1536, 8, 2, 8192, 512),
}


def build(args: argparse.Namespace) -> LlamaForCausalLM:
    layers, width, mlp, heads, kv_heads, vocabulary, length = SIZES[args.size]
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        max_position_embeddings=length,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    if args.recompute:
        model.gradient_checkpointing_enable()
    return model


def tokens(args: argparse.Namespace) -> torch.Tensor:
    *_, vocabulary, length = SIZES[args.size]
    return torch.randint(vocabulary, (1, length))


def with_accel(args: argparse.Namespace) -> None:
    """The model is built on the host."""
    engine = accel.prepare(lambda: build(args), engine="fsdp", precision="bf16", clip=1.0)
    for _ in range(3):
        print(engine.train_step(tokens(args), lambda model, ids: model(ids, labels=ids).loss).item())


def with_torch(args: argparse.Namespace) -> None:
    hw = accel.get_accelerator()
    hw.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(hw.process_group_backend())
    mesh = dist.init_device_mesh(hw.device_type, (dist.get_world_size(),))
    if args.layout == "fsdp":
        with torch.device("meta"):
            model = build(args)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        model.to_empty(device=hw.device).init_weights()
    elif args.layout == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(build(args).to(hw.device))
    else:
        model = build(args).to(hw.device)
        styles = dict.fromkeys(("self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj"), ColwiseParallel())
        styles |= dict.fromkeys(("self_attn.o_proj", "mlp.down_proj"), RowwiseParallel())
        for layer in model.model.layers:
            parallelize_module(layer, mesh, styles)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=args.layout != "tensor")
    for _ in range(3):
        ids = tokens(args).to(hw.device)
        with torch.autocast(hw.device_type, torch.bfloat16, enabled=args.layout == "ddp"):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(loss.item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("layout", choices=("fsdp", "ddp", "tensor", "accel"))
    parser.add_argument("--recompute", action="store_true")
    parser.add_argument("--peak", type=Path)
    args = parser.parse_args()
    (with_accel if args.layout == "accel" else with_torch)(args)
    if args.peak and dist.get_rank() == 0:
        args.peak.write_text(str(accel.get_accelerator().max_memory_allocated()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
