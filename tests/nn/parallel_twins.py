"""The twin scenarios that need two ranks. It prints, for each, None or what went wrong."""

import datetime
import json
import tempfile
import traceback

import torch
import torch.distributed as dist
from models import accelerated, assert_near, batch, outcomes, tiny
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, experimental
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.attention import SDPBackend, sdpa_kernel

from warpsmith.nn.hf.logits import LazyLogits

RANKS = 2


def own_batch():
    return {name: x[dist.get_rank() :] for name, x in batch().items()}


def gradients(model):
    found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in found.items()}


def two_steps(model):
    """The first has a loss on the logits too, and the second reads them only after its backward pass."""
    output = model(**own_batch())
    (output.loss + output.logits.square().mean()).backward()
    output = model(**own_batch())
    output.loss.backward()
    return gradients(model) | {"loss": output.loss, "logits": output.logits}


def ddp(model, mesh):
    return two_steps(torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True))


def fsdp(model, mesh):
    fully_shard(model.model.layers[0], mesh=mesh)
    fully_shard(model, mesh=mesh, reshard_after_forward=True)
    logits = model(**own_batch()).logits
    assert not (isinstance(logits, LazyLogits) and logits._shared.origin.is_observed), (
        "FSDP's hook would undo the fusion"
    )
    return two_steps(model)


def tensor_parallel(model, mesh):
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    parallelize_module(model.model.layers[0], mesh, plan)
    parallelize_module(model.lm_head, mesh, ColwiseParallel(output_layouts=Replicate()))
    output = model(**batch())
    output.loss.backward()
    return gradients(model) | {"logits": output.logits}


def sequence_parallel(model, mesh):
    layer = model.model.layers[0]
    plan = {"post_attention_layernorm": SequenceParallel(), "mlp.down_proj": RowwiseParallel(output_layouts=Shard(1))}
    plan |= {f"mlp.{name}_proj": ColwiseParallel(input_layouts=Shard(1)) for name in ("gate", "up")}
    parallelize_module(layer, mesh, plan)
    output = model(**{name: x.chunk(RANKS, 1)[dist.get_rank()] for name, x in batch(padding=None).items()})
    output.loss.backward()
    return gradients(model) | {"logits": output.logits}


@torch.no_grad()
def context_parallel(model, mesh):
    ids, positions = batch()["input_ids"], torch.arange(12).repeat(3, 1)
    sharded = experimental.context_parallel(mesh, buffers=[ids, positions], buffer_seq_dims=[1, 1])
    with sharded, sdpa_kernel(SDPBackend.MATH), experimental.implicit_replication():  # as it needs on the CPU
        return {"logits": model(ids, position_ids=positions).logits}


def run(rank, folder):
    wait = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", wait, RANKS, rank)
    mesh, faults = init_device_mesh("cpu", (RANKS,)), {}
    for scenario in (ddp, fsdp, tensor_parallel, sequence_parallel, context_parallel):
        theirs, ours = (tiny("llama", vocab_size=68, tie_word_embeddings=False) for _ in range(2))
        try:
            assert_near(scenario(accelerated(ours), mesh), scenario(theirs, mesh))
            assert outcomes(ours, "rope").keys() == {None}
            assert (None in outcomes(ours, "attention")) == (scenario is not context_parallel)
            faults[scenario.__name__] = None
        except Exception:
            faults[scenario.__name__] = traceback.format_exc()
    dist.all_gather_object(gathered := [None] * RANKS, faults)
    if rank == 0:
        print(json.dumps({name: gathered[0][name] or gathered[1][name] for name in faults}), flush=True)
    dist.destroy_process_group()


def main():
    torch.set_num_threads(1)
    tiny("llama")  # so that the ranks inherit its imports
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (folder,), RANKS, start_method="fork")
