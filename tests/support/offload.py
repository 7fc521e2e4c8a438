"""vLLM's OffloadingConnector copies with CUDA. This spec gives it a worker that copies on the CPU."""

import ctypes

from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec


class HostSpec(CPUOffloadingSpec):
    def get_worker(self, kv_caches):
        return HostWorker([cache.tensor for cache in kv_caches.tensors])


class HostWorker(OffloadingWorker):
    def __init__(self, tensors):
        self.tensors, self.stored, self.finished = tensors, {}, []

    def submit_store(self, job_id, source, chunks):
        pages = self.pages(source, chunks)
        for key, address, nbytes in pages:
            self.stored[key] = ctypes.string_at(address, nbytes)
        return self.report(job_id, pages)

    def submit_load(self, job_id, chunks, target):
        pages = self.pages(target, chunks)
        for key, address, nbytes in pages:
            ctypes.memmove(address, self.stored[key], nbytes)
        return self.report(job_id, pages)

    def pages(self, cache, chunks):
        """vLLM 0.32 names the cache's blocks, and 0.35 gives each page's address."""
        if hasattr(cache, "block_ids"):
            rows = [tensor[block] for tensor in self.tensors for block in cache.block_ids]
            places = [(row.data_ptr(), row.nbytes) for row in rows]
        else:
            places = zip(cache.ptrs.tolist(), cache.sizes.tolist(), strict=True)
        ids = chunks.block_ids
        return [((at // len(ids), ids[at % len(ids)]), *place) for at, place in enumerate(places)]

    def report(self, job_id, pages):
        self.finished.append(TransferResult(job_id, True, sum(nbytes for *_, nbytes in pages), 1e-3))
        return True

    def get_finished(self):
        finished, self.finished = self.finished, []
        return finished

    def wait(self, job_ids):
        """Every copy is done by the time it has been submitted."""
