"""The instruction set. Importing a module registers its translators."""

from tests.harness.emulator.instructions import (  # noqa: F401
    access,
    arithmetic,
    bitwise,
    control,
    copies,
    matrix,
    moves,
    synchronisation,
)
