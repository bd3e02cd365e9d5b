"""manyrank run -H server1:2,server2:2 --as horovodrun with_horovod.py"""

import horovod.torch as hvd
import task
import torch

hvd.init()
torch.cuda.set_device(hvd.local_rank())
model = task.make_model("mlp").cuda()
optimizer = hvd.DistributedOptimizer(
    task.make_optimizer(model.parameters()), model.named_parameters()
)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
hvd.broadcast_optimizer_state(optimizer, root_rank=0)
for _ in range(task.STEPS):
    optimizer.zero_grad()
    model(**task.share(hvd.rank(), hvd.size(), "cuda"))["loss"].backward()
    optimizer.step()

if hvd.rank() == 0:
    task.check(f"Horovod on {hvd.size()} ranks", "mlp", model.state_dict())
