"""A work folder in memory, which keeps every checkpoint that a trainer writes."""

from types import SimpleNamespace

from tqdm import tqdm


class Checkpoints:
    def __init__(self, *written):
        self.written = list(written)

    def tensor_file(self, name):
        return SimpleNamespace(exists=lambda: bool(self.written))

    def read_tensors(self, name):
        return {key: tensor.clone() for key, tensor in self.written[-1].items()}

    def write_tensors(self, name, tensors):
        self.written.append({key: tensor.clone() for key, tensor in tensors.items()})

    def progress(self, title, total, done):
        return tqdm(disable=True)
