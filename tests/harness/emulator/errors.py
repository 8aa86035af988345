"""What the emulator finds wrong with a kernel."""


class KernelError(Exception):
    """The kernel breaks a rule of the PTX ISA or of the launch."""


class Deadlock(KernelError):
    pass


class Race(KernelError):
    """The result would depend on timing."""


class BadAccess(KernelError):
    """An address is out of bounds or misaligned, or a tensor map is invalid."""


class Unsupported(KernelError):
    """The fault is the emulator's: it lacks this instruction or this form of it."""
