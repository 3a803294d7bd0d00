"""From gradients to new weights: after the backward pass or inside it, on the device or on the host."""

import math
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.backend.fused import OPTIMIZERS
from hwqat.backend.hook_results import AdamKernel
from hwqat.config.schema import TrainingConfig
from hwqat.distributed import collectives
from hwqat.distributed.dtensors import local
from hwqat.errors import UserError
from hwqat.kernels.adam import adam_step
from hwqat.kernels.checked_backend import CheckedBackend
from hwqat.kernels.device import HOST, DeviceContext, host_memory
from hwqat.plan_log import PlanLog
from hwqat.train.torchao_optimizers import MOMENTS, blank_state, make_adam, step_by_kernel


class OptimizerPlan:
    """How the config's optimizer runs on this backend. Refuses what cannot work."""

    def __init__(
        self,
        config: TrainingConfig,
        dtype: torch.dtype,
        context: DeviceContext,
        log: PlanLog,
        vector_unit: float | None = None,
    ) -> None:
        """Settle the optimizer for trained parameters of that `dtype`.

        With a `vector_unit`, each update of a norm or a bias is multiplied by that times the value's size.
        Such values differ a hundredfold within a model, so no one rate suits them.
        """
        self.vector_unit = vector_unit
        settings, backend = config.optimizer, context.backend
        self.settings = settings
        self.clip = config.train.clip_grad_norm
        self.pinned = backend.capabilities.pinned_memory
        self.stochastic_rounding = dtype == torch.bfloat16
        if settings.in_backward and (self.clip or config.train.grad_accum > 1):
            key = "train.clip_grad_norm" if self.clip else "train.grad_accum"
            raise UserError(
                f"optimizer.in_backward uses each gradient at once, so it cannot work with {key}."
            )
        if self.stochastic_rounding and settings.name == "sgd":
            raise UserError(
                "train.master_weights=false needs stochastic rounding, which sgd lacks. Use adamw."
            )
        self.replicas = config.sharding.replicas
        if self.stochastic_rounding and self.replicas > 1:
            raise UserError(
                "train.master_weights=false rounds at random, so sharding.replicas would drift apart. "
                "Leave one of them out."
            )
        self.on_host = (
            settings.cpu_offload or config.sharding.cpu_offload
        ) and not backend.shares_host_memory
        self.offload = self.on_host and not config.sharding.cpu_offload  # else the shards are there already
        if settings.cpu_offload and not self.on_host:
            log.note("optimizer.cpu_offload saves nothing here: this device's memory is the host's.")

        self.from_torchao = self.stochastic_rounding or settings.name not in OPTIMIZERS
        self.kernel = self._adam_kernel(dtype, context, log) if self.from_torchao else None
        self.fused = settings.fused and not self.from_torchao
        if self.fused and not self.on_host and not backend.fused_optimizer(settings.name, dtype):
            self.fused = False
            log.note(f"{backend.name} has no fused {settings.name} here, so the unfused one runs.")
        self._describe(log)

    def _adam_kernel(self, dtype: torch.dtype, context: DeviceContext, log: PlanLog) -> AdamKernel | None:
        """Return Adam's kernel, or None for torchao's own step, which is always compiled with inductor."""
        name = self.settings.name
        backend = CheckedBackend(host_memory().backend, True, log) if self.on_host else context.backend
        if name.endswith("-fp8") and not _has_fp8(backend.device):
            raise UserError(f"{backend.name} has no fp8 for the state of {name}. Use {name[:-3]}8bit.")
        if self.settings.fused and (kernel := backend.adam_kernel(dtype)):
            return kernel
        if backend.capabilities.compile_backend == "inductor" and not self.on_host:
            return None
        log.note(f"The {name} step cannot be compiled here, so it runs eagerly, which is slower.")
        return adam_step

    def _describe(self, log: PlanLog) -> None:
        settings = self.settings
        traits = {
            "fused": self.fused or self.kernel not in (None, adam_step),
            "bf16 weights with stochastic rounding": self.stochastic_rounding,
            "in the backward pass": settings.in_backward,
            "on the host": self.on_host,
        }
        described = [settings.name, *(trait for trait, holds in traits.items() if holds)]
        log.decide("optimizer", f"{', '.join(described)}, lr {settings.lr:g} ({settings.schedule})")

    def make(self, parameters: list[Tensor]) -> torch.optim.Optimizer:
        settings = self.settings
        options: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
        if settings.name == "sgd":
            options["momentum"] = settings.momentum
        else:
            options |= {"betas": settings.betas, "eps": settings.eps}
        if self.from_torchao:
            return make_adam(settings.name, parameters, self.stochastic_rounding, **options)
        return OPTIMIZERS[settings.name](parameters, fused=self.fused or None, **options)


class Updater:
    """Call `begin`, run the step's backward passes, then call `finish`.

    The optimizer sees only plain tensors: of a sharded parameter, this rank's rows.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], how: OptimizerPlan) -> None:
        self.how = how
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        # What the optimizer updates for each parameter: its own memory, or its copy on the host.
        stepped_for = self._host_copy if how.offload else local
        self.stepped: dict[Tensor, Tensor] = {parameter: stepped_for(parameter) for parameter in trained}
        self.optimizer = how.make(list(self.stepped.values()))
        self._norms: list[Tensor] = []
        hooked = trained if how.offload or how.settings.in_backward else []
        self._hooks = [p.register_post_accumulate_grad_hook(self._gradient_is_ready) for p in hooked]

    def close(self) -> None:
        """Let go of the optimizer's state, which the parameters' hooks would keep alive."""
        for hook in self._hooks:
            hook.remove()
        self.optimizer.state.clear()

    def begin(self, lr: float) -> None:
        self._norms = []
        if self.how.settings.name != "sgd":
            self._make_state()
        for group in self.optimizer.param_groups:
            group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr

    def finish(self) -> float:
        """Update the weights, and return the gradients' norm before clipping."""
        ready = self._take_gradients(self.stepped)
        own = float(torch.linalg.vector_norm(torch.stack(self._norms)))
        norm = math.sqrt(collectives.totals([own * own])[0] / self.how.replicas)
        if self.how.clip:
            stepped = [self.stepped[parameter] for parameter in ready]
            nn.utils.clip_grads_with_norm_(stepped, self.how.clip, torch.tensor(norm))
        self._update(ready)
        return norm

    def _make_state(self) -> None:
        """Make the moments before the first pass. Made after it, they would lie scattered in the gaps that
        the pass left, and the next one would have to take fresh memory."""
        for stepped in self.stepped.values():
            if not (state := self.optimizer.state[stepped]):
                state["step"] = torch.zeros((), device=stepped.device if self.how.fused else HOST)
                state |= {key: blank_state(self.optimizer, stepped.detach(), key) for key in MOMENTS}

    def _host_copy(self, parameter: Tensor) -> Tensor:
        copy = local(parameter).detach().to(HOST)
        return (copy.pin_memory() if self.how.pinned else copy).requires_grad_()

    def _gradient_is_ready(self, parameter: Tensor) -> None:
        if self.how.offload and parameter.grad is not None:
            copy, grad = self.stepped[parameter], local(parameter.grad).to(HOST)
            copy.grad = grad if copy.grad is None else copy.grad.add_(grad)
            parameter.grad = None
        if self.how.settings.in_backward:
            self._update(self._take_gradients([parameter]))

    def _take_gradients(self, parameters: Collection[Tensor]) -> list[Tensor]:
        """Hand the gradients to the optimizer and note their norm. Return the parameters that had one."""
        for parameter in parameters:
            if self.stepped[parameter] is not parameter and parameter.grad is not None:
                self.stepped[parameter].grad, parameter.grad = local(parameter.grad), None
        grads = {p: grad for p in parameters if (grad := self.stepped[p].grad) is not None}
        if grads:
            self._norms.append(_norm(list(grads.values())))
        return list(grads)

    @torch.no_grad()
    def _update(self, ready: list[Tensor]) -> None:
        if not ready:
            return
        stepped = [self.stepped[parameter] for parameter in ready]
        vectors = [one for one in stepped if one.ndim < 2 and self.how.vector_unit]
        starts = [one.clone() for one in vectors]
        if self.how.kernel:
            step_by_kernel(self.optimizer, self.how.kernel, stepped)
        else:
            # In the backward pass there is a step for each parameter, which must not look at all the others.
            (group,) = self.optimizer.param_groups
            every, group["params"] = group["params"], stepped
            self.optimizer.step()
            group["params"] = every
        for vector, start in zip(vectors, starts, strict=True):
            vector.copy_(start.lerp(vector, start.abs() * (self.how.vector_unit or 0)))
        for parameter in ready:
            self.stepped[parameter].grad = None
            if self.how.offload:
                local(parameter).copy_(self.stepped[parameter])


def _has_fp8(device: torch.device) -> bool:
    try:
        torch.zeros(1, dtype=torch.float8_e4m3fn, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def _norm(grads: list[Tensor]) -> Tensor:
    if grads[0].device == HOST:  # there a whole tensor's norm takes one thread, and its rows' take all
        grads = [torch.linalg.vector_norm(grad, dim=-1, dtype=torch.float32) for grad in grads]
    return nn.utils.get_total_norm(grads).float()
