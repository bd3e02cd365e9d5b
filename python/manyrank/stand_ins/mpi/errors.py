"""MPI's errors, and the refusal of what the stand-in lacks."""

from typing import NoReturn


class MpiError(RuntimeError):
    """`MPI.Exception`."""


class Missing(NotImplementedError, AttributeError):
    pass


def refusal_of(name: str) -> str:
    return (
        f"there is no MPI on simulated nodes, and manyrank's stand-in for mpi4py has no {name}."
        " For real MPI, use `manyrank exec --devices N -- mpirun ...`"
    )


def refuse(name: str) -> NoReturn:
    raise Missing(refusal_of(name))


class _PartialClass(type):
    def __getattr__(cls, name: str) -> NoReturn:
        refuse(name)


class Partial(metaclass=_PartialClass):
    """A class of mpi4py's, of which the stand-in has only a part."""

    def __getattr__(self, name: str) -> NoReturn:
        refuse(name)
