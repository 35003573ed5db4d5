"""What a VM cannot enforce for a spec, and opening a sandbox in one."""

from hutch._backends.microvm import image, machine, scratch_disk
from hutch._backends.microvm.vm import EmulatingJail, KvmJail, MicroVMLaunch
from hutch._client.connection import GuestConnection
from hutch._launch import unsupported
from hutch._launch.forked import startup
from hutch._launch.forked.template_client import Template
from hutch._launch.namespaces import diagnosis
from hutch._launch.namespaces.namespaced_guest import NativeLaunch
from hutch._model.errors import BackendError, BackendUnavailableError
from hutch._model.operations import Spec
from hutch._model.policy import limits_of
from hutch._runtime import event_loop
from hutch._wire.vm_layout import MAX_OPEN_FILES


async def find_unsupported(spec: Spec, *, kvm: bool) -> dict[str, str]:
    machine.find_qemu()
    image.load()
    if not limits_of(spec.policy).disk_fits_in_memory or spec.workspace is not None:
        scratch_disk.find_mkfs()
    probing = event_loop.background(event_loop.in_thread(machine.probe, kvm))
    await _jail_template(spec, kvm)
    if failure := await probing:
        emulate = ", or try hutch.MicroVM(accel='tcg')" * kvm
        raise BackendUnavailableError(
            f"QEMU cannot make the machine ({failure}); "
            f"install a build with the microvm machine, 9p and seccomp{emulate}"
        )
    reasons = dict(unsupported.IMAGE)
    if spec.policy.network == "host":
        reasons["network"] = "a VM has no network device; list the hosts to allow"
    reasons |= unsupported.security(spec)
    if (limits_of(spec.policy).open_files or 0) > MAX_OPEN_FILES:
        reasons["open_files"] = f"its kernel allows at most {MAX_OPEN_FILES}"
    return reasons


async def open_sandbox(spec: Spec, *, kvm: bool) -> GuestConnection:
    template = await _jail_template(spec, kvm)
    try:
        return await startup.launch_on_demand(template, MicroVMLaunch, spec)
    except EOFError:
        raise BackendError(startup.ENDED_AT_START) from None


async def _jail_template(spec: Spec, kvm: bool) -> Template:
    if diagnosis.is_blocked():
        raise BackendUnavailableError(diagnosis.explain("QEMU's confinement needs them"))
    # What is preloaded belongs in the VM, and never runs on the host's kernel.
    jail, spec = KvmJail if kvm else EmulatingJail, spec._replace(preload=())
    return await startup.template_for(jail, NativeLaunch, spec, spare=False)
