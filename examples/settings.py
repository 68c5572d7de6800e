"""A slow setting: anomaly detection, fp32, or an optimizer that loops over its tensors."""

import torch
from models import gpt, vit
from workload import adamw, loader, options, train_step

args = options(50, what=("anomaly", "fp32", "optimizer"))
fault = None if args.fixed else args.what
if args.what == "optimizer":
    model, data = gpt(batch_size=4, depth=24)
    args.steps *= 3
else:
    model, data = gpt() if args.what == "anomaly" else vit()
optimizer = adamw(model)
if fault == "anomaly":
    torch.autograd.set_detect_anomaly(True)  # planted: anomaly
if fault == "optimizer":
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, foreach=False)

for batch in loader(data, args.steps // 3 if fault == "fp32" else args.steps):
    train_step(model, optimizer, batch, bf16=fault != "fp32")
