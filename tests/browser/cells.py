"""Cells that the browser tests run. The stuck ones hang in a worker, but not in the kernel."""

STUCK_POOL = """
    import multiprocessing as mp, os, time
    KERNEL = os.getpid()

    def square(number):
        if number >= 3 and os.getpid() != KERNEL:
            time.sleep(1000)
        return number * number

    with mp.Pool(2) as pool:
        print(pool.map(square, range(8), chunksize=1))
"""
SQUARES = "[0, 1, 4, 9, 16, 25, 36, 49]"

STUCK_LOADER = """
    import os, time
    from torch.utils.data import DataLoader
    KERNEL = os.getpid()

    class Sticky:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            if index in (4, 6) and os.getpid() != KERNEL:
                time.sleep(1000)
            return 10 * index

    print([batch.tolist() for batch in DataLoader(Sticky(), batch_size=2, num_workers=2)])
"""
BATCHES = "[[0, 10], [20, 30], [40, 50], [60, 70]]"

CRASH = """
    import faulthandler, multiprocessing as mp

    def decode_frame(name):
        faulthandler._sigsegv()

    with mp.Pool(1) as pool:
        pool.map(decode_frame, ["clip-7.mp4"])
"""

# Inside an ipywidgets container, JupyterLab draws the dashboard as other hosts do.
IN_A_BOX = "import ipywidgets, mpnb; display(ipywidgets.VBox([mpnb.dashboard()]))"

# The `lazy` device holds real data off the CPU, and needs no hardware.
LAZY_DEVICE = """
    %%spawn_safe --setup
    import torch, torch._lazy.ts_backend
    torch._lazy.ts_backend.init()
"""
DEVICE_TENSOR = """
    from torch.utils.data import DataLoader

    class Scaled:
        def __init__(self):
            self.scale = torch.ones(2, 3).to("lazy")

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return index * self.scale.cpu().sum().item()

    list(DataLoader(Scaled(), batch_size=None, num_workers=1))
"""

HIDE_MPNB = """
    import sys

    class Hide:
        def find_spec(name, path, target=None):
            if name == "mpnb":
                raise ModuleNotFoundError(f"No module named {name!r}")

    sys.meta_path.insert(0, Hide)
"""

CROWD = """
    import multiprocessing as mp, types, torch, torch._lazy.ts_backend
    torch._lazy.ts_backend.init()

    def use(model=None, x=None, table=None, scale=None):
        pass

    pool = mp.Pool(64)
    pool.apply(use, (torch.nn.Transformer(8, 2, dim_feedforward=8, batch_first=True),))
    pool.apply(use, (), {"x": torch.ones(2)})
    pool.apply(use, (), {"x": torch.ones(3, 3).double()})
    pool.apply(use, (), {"scale": torch.ones(2).to("lazy")})
"""
FLOOD = """
    table = types.SimpleNamespace(**{f"layer_{i}": torch.zeros(2, 2) for i in range(1200)})
    pool.apply(use, (), {"table": table})
"""
