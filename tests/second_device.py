"""A second device that computes on the CPU, under CUDA's rules.

Its tensors do not mix with the CPU's and give no NumPy array. It also refuses what a cluster's GPU
may: a batch of outer products, and ``cumsum`` of floats under ``deterministic``. It says nothing of
kernels, autocast or NCCL.

Importing this changes torch for good, so only a process of its own may.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pytorch_lightning
import safetensors.torch
import torch
import transformers
from pytorch_lightning.accelerators import CPUAccelerator
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

from lightning_mil.cluster import trainers
from lightning_mil.data import view
from lightning_mil.store import folder
from lightning_mil.text.encoders import convnet


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, *arguments, **options):
        return torch.get_rng_state()

    def set_rng_state(self, *arguments, **options):
        pass


_setup_privateuseone_for_python_backend("emulated", Backend())
torch.autograd.set_multithreading_enabled(False)
DEVICE, aten = torch.device("emulated", 0), torch.ops.aten
TAKE_CPU_INDICES = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}
FACTORIES = ["arange", "arange.start", "arange.start_step", "randperm", "eye", "empty_strided"]
FACTORIES += ["empty.memory_format", "_copy_from", "zeros", "ones", "full", "rand", "scalar_tensor"]


class DeviceTensor(torch.Tensor):
    n_operations = 0
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        with torch.inference_mode(held.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls, held.shape, dtype=held.dtype, device=DEVICE, **layout
            )
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        if operator is aten._has_compatible_shallow_copy_type.default:
            return False
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), composite):
            return operator._op_dk(composite, *arguments, **options or {})
        return compute(operator, *arguments, **options or {})

    def __repr__(self):
        return f"DeviceTensor({self.held})"

    def __reduce_ex__(self, protocol):
        return self.held.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter(self) else copy

    def __getitem__(self, index):
        return super().__getitem__(as_tensors(index))

    def __setitem__(self, index, value):
        if isinstance(value, int | float):
            value = torch.tensor(value, dtype=self.dtype, device=DEVICE)
        super().__setitem__(as_tensors(index), value)

    def tolist(self):
        return self.held.tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert a tensor on the second device to numpy")
        return self.held.numpy(force=True)


def is_parameter(tensor):
    return isinstance(tensor, torch.nn.Parameter)


def as_tensors(index):
    if isinstance(index, tuple):
        return tuple(map(as_tensors, index))
    return torch.from_numpy(np.array(index)) if isinstance(index, list | np.ndarray) else index


def on_cpu(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.held if isinstance(value, DeviceTensor) else value


def check(operator, arguments, options):
    kind = operator._overloadpacket
    checked = arguments[:1] + arguments[2:] if kind in TAKE_CPU_INDICES else arguments
    tensors = [x for x in tree_leaves((checked, options)) if isinstance(x, torch.Tensor)]
    takes_scalars = kind not in (aten.stack, aten.cat)
    strays = [x for x in tensors if x.device != DEVICE and (x.dim() or not takes_scalars)]
    if (strays and kind is not aten._to_copy) or options.get("generator") is not None:
        raise RuntimeError(f"Expected all tensors to be on the same device: {operator}")
    if kind is aten.bmm and arguments[0].shape[2] == 1:
        raise RuntimeError("CUDA would compile a kernel for this batch of outer products")
    is_strict = torch.are_deterministic_algorithms_enabled()
    if kind is aten.cumsum and is_strict and arguments[0].is_floating_point():
        raise RuntimeError("CUDA has no deterministic cumsum of floats")


def compute(operator, *arguments, **options):
    DeviceTensor.n_operations += 1
    if operator in (aten.copy_.default, aten._copy_from.default):
        target, source = arguments[:2] if operator is aten.copy_.default else arguments[1::-1]
        on_cpu(target).copy_(on_cpu(source))
        return target
    check(operator, arguments, options)
    call = partial(operator, *tree_map(on_cpu, arguments), **tree_map(on_cpu, options))
    if operator.is_view and torch.is_inference_mode_enabled() and not arguments[0].is_inference():
        with torch.inference_mode(False), torch.no_grad():
            result = call()
    else:
        result = call()
    if options.get("device") is not None and options["device"].type == "cpu":
        return result
    given = [x for x in tree_leaves((arguments, options)) if isinstance(x, DeviceTensor)]
    changed = {id(x.held): x for x in given} if operator._schema.is_mutable else {}

    def wrap(value):
        if id(value) in changed:
            return changed[id(value)]
        return DeviceTensor(value) if isinstance(value, torch.Tensor) else value

    return tree_map(wrap, result)


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def trainer_on_device(**settings):
    own = {"accelerator": Accelerator(), "devices": 1, "strategy": SingleDeviceStrategy(DEVICE)}
    return pytorch_lightning.Trainer(**settings | own)


def tensor(data, *arguments, device=None, make=torch.tensor, **options):
    return make(data, *arguments, **options).to(device)


def keep_on(device, bags):
    used, places = np.unique(bags.feature_rows, return_inverse=True)
    return replace(bags, features=bags.features[used].to(device), feature_rows=places)


def save_file(tensors, path):
    """safetensors reads a tensor's memory, as it can a GPU's."""
    safetensors.torch.save_file({name: own.cpu() for name, own in tensors.items()}, path)


def save_pretrained(model, *arguments, save=transformers.PreTrainedModel.save_pretrained):
    device = model.device
    save(model.cpu(), *arguments)
    model.to(device)


library = torch.library.Library("aten", "IMPL")
for name in FACTORIES:
    packet, _, overload = name.partition(".")
    factory = getattr(getattr(aten, packet), overload or "default")
    library.impl(name, partial(compute, factory), "PrivateUse1")
# torch lists the factories that heed `with torch.device(...)` once. The real one must be on it, or
# transformers leaves an encoder's buffers uninitialised.
_device_constructors()
torch.tensor, transformers.PreTrainedModel.save_pretrained = tensor, save_pretrained
trainers.Trainer, view.keep_on = trainer_on_device, keep_on
folder.best_device = lambda: DEVICE
folder.save_file = convnet.save_file = save_file
