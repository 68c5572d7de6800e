"""DDP in which rank 2 is late, in data or in forward; or healthy DDP that evaluates on rank 0.

Start it with: CUDA_VISIBLE_DEVICES= torchrun --nproc-per-node 4 ranks.py
"""

import time

import torch
import torch.distributed as dist
from models import cnn
from workload import adamw, loader, loss_of, options, train_step

args = options(steps=35, late=("data", "forward", "nowhere"))
dist.init_process_group("gloo")
module, data = cnn(batch_size=32)
delay_s = 0.1 if dist.get_rank() == 2 and not args.fixed else 0
if args.late == "forward":
    module.register_forward_pre_hook(lambda *_: time.sleep(delay_s))  # planted: forward
model = torch.nn.parallel.DistributedDataParallel(module)
optimizer = adamw(model)

batches = loader(data, args.steps, wait_s=delay_s if args.late == "data" else 0)
for number, batch in enumerate(batches, 1):
    train_step(model, optimizer, batch)
    if args.late == "nowhere" and number % 25 == 0 and dist.get_rank() == 0:
        with torch.no_grad():
            for batch in loader(data, 100):
                loss_of(module, batch)

dist.barrier()  # gloo aborts if one of its threads still holds a tensor as Python ends
dist.destroy_process_group()
