"""Subclasses, attributes, gradients, views and odd layouts, to a worker and back."""

# %%
import multiprocessing as mp

import torch

torch.set_num_threads(1)


class Tagged(torch.Tensor):
    pass


def make():
    base = torch.arange(200_000.0)
    tagged = torch.ones(2).as_subclass(Tagged)
    tagged.note = "kept"
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.full((2,), 3.0)
    return {
        "views": (base[10:20], base[15:25]),
        "row": base[500:504].clone().expand(2, 4),
        "tagged": tagged,
        "weight": weight,
        "computed": weight * 2,
        "half": torch.ones(2, dtype=torch.bfloat16),
        "quantized": torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.quint8),
        "compressed": torch.eye(2).to_sparse_csr(),
        "empty": torch.empty(0, 3),
        "meta": torch.empty(4, device="meta"),
        "large": torch.ones(3, 500_000).t(),
    }


def check(made):
    first, second = made["views"]
    first[5] = -1
    assert second[0] == -1 and second[1] == 16
    assert made["row"].stride() == (0, 1)
    assert type(made["tagged"]) is Tagged and made["tagged"].note == "kept"
    assert type(made["weight"]) is torch.nn.Parameter and made["weight"].grad.tolist() == [3, 3]
    assert made["computed"].tolist() == [2, 2] and made["half"].dtype is torch.bfloat16
    assert made["quantized"].dequantize().tolist() == [1, 1]
    assert made["compressed"].layout is torch.sparse_csr and made["compressed"].to_dense().trace() == 2
    assert made["empty"].shape == (0, 3) and made["meta"].is_meta
    assert made["large"].stride() == (1, 500_000) and made["large"].sum() == 1_500_000
    return True


def produce(results):
    results.put({"large": torch.ones(1_000_000), "many": [torch.ones(500) for _ in range(100)]})


# %%
with mp.Pool(1) as pool:
    made = pool.apply(make)
    assert made["views"][0].untyped_storage().nbytes() < 1000
    assert check(made) and pool.apply(check, (make(),))
    held = make()
    assert pool.apply(lambda: check(held))

# %%
results = mp.Queue()
producer = mp.Process(target=produce, args=(results,))
producer.start()
producer.join()
made = results.get(timeout=30)
assert made["large"].sum() == 1_000_000 and sum(made["many"]).sum() == 50_000
