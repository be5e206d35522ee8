import deepspeed
import shared
import torch.nn.functional as F

model = shared.model()
config = {
    "train_batch_size": shared.BATCH,
    "gradient_clipping": 0,
    "optimizer": {"type": "Adam", "params": {"lr": shared.LR}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1024, "allgather_bucket_size": 1024},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
x, labels = (column.to(engine.device) for column in shared.own_rows())
for _ in range(shared.STEPS):
    engine.backward(F.cross_entropy(engine(x), labels))
    engine.step()
engine.save_checkpoint(shared.OUT / "deepspeed")
shared.report(model[0].weight.device, model[0].weight)
