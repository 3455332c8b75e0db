"""A few processes in a Gloo group on the loopback interface, which run what they are sent."""

import multiprocessing
import os
import pickle
import traceback

import torch
import torch.distributed as dist

PATIENCE = 120  # seconds; far less than Gloo's own, so that a hang fails the test

#: In each rank, the groups by their size. Their ranks are not the global ones.
GROUPS = {}


def _serve(rank, size, store, pipe, interfaces):
    os.environ["GLOO_SOCKET_IFNAME"] = ",".join(["lo"] * interfaces)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    GROUPS.update({n: dist.new_group(range(size - n, size)) for n in range(1, size)})
    GROUPS[size] = None
    while True:
        function, arguments, keywords = pickle.loads(pipe.recv_bytes())
        try:
            answer = function(*arguments, **keywords), None
        except Exception:
            answer = None, traceback.format_exc()
        pipe.send_bytes(pickle.dumps(answer))  # a pipe's own pickler would share tensors' memory


class Ranks:
    def __init__(self, size, folder, interfaces=1):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["pytest", "fastattn.torch"])  # so torch is imported once
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = rank, size, folder / "store", theirs, interfaces
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, size, function, *arguments, **keywords):
        """Call the function in each rank of `GROUPS[size]`. One that dies answers "died"."""
        for pipe in self.pipes[-size:]:
            pipe.send_bytes(pickle.dumps((function, arguments, keywords)))
        answers = [self._answer(pipe) for pipe in self.pipes[-size:]]
        errors = [error for _, error in answers if error]
        assert not errors, "\n".join(errors)
        return [result for result, _ in answers]

    @staticmethod
    def _answer(pipe):
        assert pipe.poll(PATIENCE), "a rank hangs"
        try:
            return pickle.loads(pipe.recv_bytes())
        except EOFError:
            return "died", None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()
