"""One job of two ranks, started in each of the usual ways: job.py WAY FOLDER PORT."""

import multiprocessing
import os
import sys
import time

WAY, FOLDER, PORT = sys.argv[-3:]


def spawned(rank):
    import torch
    from steps import train

    if WAY == "spawn":
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=PORT)
    address = {"spawn": "env://", "file": f"file://{FOLDER}/store"}.get(WAY, f"tcp://127.0.0.1:{PORT}")
    torch.distributed.init_process_group("gloo", init_method=address, rank=rank, world_size=2)
    if not os.fork():  # as a DataLoader's worker, it inherits every socket
        time.sleep(600)
    train(FOLDER)


def titled(rank):
    """As the workers of vLLM and SGLang name themselves."""
    from setproctitle import setproctitle

    setproctitle({"vllm": f"VLLM::Worker_TP{rank}", "sglang": f"sglang::scheduler_PP{rank}_TP0"}[WAY])
    spawned(rank)


def with_lightning():
    import lightning
    import torch
    from steps import train

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch, number):
            train(FOLDER)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", barebones=True, max_epochs=1)
    trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(4, 1)))


def with_ray():
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer
    from steps import train

    folder = FOLDER
    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=100 << 20)
    scaling, run = ScalingConfig(num_workers=2), RunConfig(storage_path=folder)
    TorchTrainer(lambda: train(folder), scaling_config=scaling, run_config=run).fit()


def as_a_rank():
    """The launcher has started this process as one of the ranks."""
    if WAY == "renamed":
        from setproctitle import setproctitle

        setproctitle("trainer")
    import torch
    from steps import train

    if WAY == "accelerate":
        import accelerate

        accelerate.Accelerator(cpu=True)
    else:
        torch.distributed.init_process_group("gloo")
    train(FOLDER)


if __name__ == "__main__":
    if WAY in ("spawn", "file"):
        import torch

        torch.multiprocessing.spawn(spawned, nprocs=2)
    elif WAY in ("vllm", "sglang"):
        from setproctitle import setproctitle

        # They rename the parent too, so the workers' settings are two generations up.
        if os.fork():
            os.wait()
        else:
            setproctitle("VLLM::EngineCore")
            workers = [multiprocessing.get_context("spawn").Process(target=titled, args=(n,)) for n in (0, 1)]
            for worker in workers:
                worker.start()
            workers[0].join()
    else:
        {"lightning": with_lightning, "ray": with_ray}.get(WAY, as_a_rank)()
