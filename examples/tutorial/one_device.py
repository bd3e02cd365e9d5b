"""Training on one GPU: manyrank run -n 1 one_device.py"""

import torch
import torch.nn.functional as F
from common import STEPS, batch, make_model

model = make_model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(STEPS):
    inputs, targets = batch(step)
    loss = F.mse_loss(model(inputs), targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
