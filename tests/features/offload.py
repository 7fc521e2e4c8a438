"""vLLM's OffloadingConnector copies with CUDA. This spec gives it a worker that copies on the CPU."""

from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec


class HostSpec(CPUOffloadingSpec):
    def get_worker(self, kv_caches):
        return HostWorker([cache.tensor for cache in kv_caches.tensors])


class HostWorker(OffloadingWorker):
    def __init__(self, tensors):
        self.tensors, self.stored, self.finished = tensors, {}, []

    def submit_store(self, job_id, src_spec, dst_spec):
        for block, chunk in zip(src_spec.block_ids, dst_spec.block_ids, strict=True):
            self.stored[chunk] = [tensor[block].clone() for tensor in self.tensors]
        return self.report(job_id, src_spec)

    def submit_load(self, job_id, src_spec, dst_spec):
        for chunk, block in zip(src_spec.block_ids, dst_spec.block_ids, strict=True):
            for tensor, page in zip(self.tensors, self.stored[chunk], strict=True):
                tensor[block] = page
        return self.report(job_id, dst_spec)

    def report(self, job_id, blocks):
        nbytes = len(blocks.block_ids) * sum(tensor[0].nbytes for tensor in self.tensors)
        self.finished.append(TransferResult(job_id, True, nbytes, 1e-3))
        return True

    def get_finished(self):
        finished, self.finished = self.finished, []
        return finished

    def wait(self, job_ids):
        """Every copy is done by the time it has been submitted."""
