"""Reading from the GPU: the loss before a wait for data, each gradient's norm, or each layer."""

import torch
from models import cnn, gpt
from workload import adamw, loader, loss_of, options

args = options(read=("loss", "gradients", "layers"))
model, data = cnn() if args.read != "gradients" else gpt()
optimizer, total = adamw(model), 0.0


def check(module: torch.nn.Module, inputs: object, output: torch.Tensor) -> None:
    is_bad = output[0, 0].isnan().any()
    if not args.fixed and is_bad:  # planted: layers
        raise ValueError(f"{module} gave NaN")


for module in model.modules() if args.read == "layers" else ():
    module.register_forward_hook(check)

for batch in loader(data, args.steps, wait_s=0.012 if args.read == "loss" else 0):
    loss = loss_of(model, batch)
    loss.backward()
    for parameter in model.parameters() if args.read == "gradients" and not args.fixed else ():
        total += parameter.grad.norm().item()  # planted: gradients
    optimizer.step()
    optimizer.zero_grad()
    if args.read == "loss":
        total += loss.detach() if args.fixed else loss.item()  # planted: loss
