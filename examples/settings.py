"""A slow setting: anomaly detection, fp32, or an optimizer that loops over its tensors."""

import torch
from models import DEVICE, gpt, lstm, vit
from workload import adamw, loader, options, train_step


class WithSpeakers(torch.nn.Module):
    """It adds a vector for each of many speakers, so it has many small tensors."""

    def __init__(self, body: torch.nn.Module) -> None:
        super().__init__()
        self.body = body
        self.speakers = torch.nn.ParameterList(torch.zeros(1024, device=DEVICE) for _ in range(900))
        self._vectors = list(self.speakers)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.body(tokens) + torch.stack(self._vectors).mean(0).bfloat16()


args = options(50, what=("anomaly", "fp32", "optimizer"))
fault = None if args.fixed else args.what
model, data = {"anomaly": gpt, "fp32": vit, "optimizer": lstm}[args.what]()
if args.what == "optimizer":
    model, args.steps = WithSpeakers(model), 2 * args.steps
optimizer = adamw(model)
if fault == "anomaly":
    torch.autograd.set_detect_anomaly(True)  # planted: anomaly
if fault == "optimizer":
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, foreach=False)

for batch in loader(data, args.steps // 3 if fault == "fp32" else args.steps):
    train_step(model, optimizer, batch, bf16=fault != "fp32")
