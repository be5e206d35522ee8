"""The dtypes and the checkpoint's size when peft's LoRA fine-tunes SmolLM2-135M in bf16."""

import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

import accel
from accel.testing import run_ranks


def fine_tune(folder: str, engine_name: str, checkpoint: Path) -> str:
    import peft
    import transformers

    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    engine = accel.prepare(model, optimizer=torch.optim.AdamW(model.parameters(), 1e-3), engine=engine_name)
    rows = engine.shard(torch.arange(100, 108).view(2, 4))

    def step() -> float:
        return float(engine.train_step(rows, lambda own, ids: own(ids, labels=ids, use_cache=False).loss))

    first = step()
    engine.save(checkpoint)
    second = step()
    engine.load(checkpoint)
    resumed = step()
    frozen = {weight.dtype for weight in model.parameters() if not weight.requires_grad}
    size = sum(file.stat().st_size for file in checkpoint.iterdir())
    return f"base in {frozen}, {size / 1e6:.1f} MB; losses {first:.4f}, {second:.4f}, resumed {resumed:.4f}"


def main() -> None:
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "model.safetensors"])
    for ranks, engine_name in ((1, "single"), (2, "fsdp")):
        with tempfile.TemporaryDirectory() as scratch:
            result = run_ranks(fine_tune, ranks, folder, engine_name, Path(scratch, "saved"))[0]
        print(f"{engine_name}: {result}", flush=True)


if __name__ == "__main__":
    main()
