"""Pipeline parallelism: manyrank run -n 2 pipeline.py --schedule zerobubble"""

from harness import Run, whole_parameters
from model import batch, loss_of, optimizer_for
from torch.distributed import pipelining

MICROBATCHES = 4
SCHEDULES = {  # the class, and its stages on each rank
    "gpipe": (pipelining.ScheduleGPipe, 1),
    "1f1b": (pipelining.Schedule1F1B, 1),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, 2),
    "zerobubble": (pipelining.ScheduleInterleavedZeroBubble, 2),
}

run = Run(__doc__, schedule={"choices": SCHEDULES, "default": "1f1b"})
schedule_class, per_rank = SCHEDULES[run.args.schedule]
count = run.size * per_rank
parts = {index: run.model().keep_stage(index, count) for index in range(run.rank, count, run.size)}
stages = [pipelining.PipelineStage(part, index, count, run.device) for index, part in parts.items()]
schedule = schedule_class(stages if per_rank > 1 else stages[0], MICROBATCHES, loss_fn=loss_of)
optimizer = optimizer_for(p for part in parts.values() for p in part.parameters())

for step in run.steps:
    tokens, target = batch(step, run.device)
    optimizer.zero_grad()
    inputs = [tokens] if run.rank == 0 else []
    schedule.step(*inputs, target=target if run.rank == run.size - 1 else None)
    optimizer.step()

parameters = {name: p for part in parts.values() for name, p in whole_parameters(part).items()}
run.check(f"The {run.args.schedule} pipeline", parameters)
