"""One rank of a torchrun job: gloo's own threads send and receive tensors that are paged out."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
ramp = torch.arange(2**23, dtype=torch.int32)
tensors = [ramp * (rank + index) for index in range(9)]  # 288 MiB
for tensor in tensors:
    dist.all_reduce(tensor)
for index, tensor in enumerate(tensors):
    assert torch.equal(tensor, ramp * sum(other + index for other in range(ranks)))

dist.broadcast(tensors[0].fill_(rank), src=ranks - 1)
assert (tensors[0] == ranks - 1).all()
dist.barrier()
if rank == 0:
    print(ranks, "ranks agree")
dist.destroy_process_group()
