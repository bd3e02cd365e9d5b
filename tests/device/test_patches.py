"""The registry has every patch of torch, and each fits the torch that is installed."""

import ast
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import manyrank
from manyrank.cli import patch_audit
from manyrank.torch_compat import native, registry

PACKAGE = Path(manyrank.__file__).parent
SOURCES = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}
MUTATORS = {"update", "add", "append", "extend", "insert", "pop", "clear", "setdefault", "remove"}


def test_every_patch_fits_this_torch():
    assert patch_audit.audit()["misfits"] == []


def test_every_op_that_is_listed_in_cpp_exists():
    assert native().unknown_listed_ops() == []


def test_the_doctor_imports_every_module_that_declares_patches():
    patch_audit.audit()
    declaring = [file for file, text in SOURCES.items() if "Patches(" in text]
    modules = {f"manyrank.{file.removesuffix('.py').replace('/', '.')}" for file in declaring}
    assert len(modules) > 10
    assert modules - sys.modules.keys() == set()


def writes_into_torch(source):
    """The lines that change something which is reached from torch by its name."""
    nodes = list(ast.walk(ast.parse(source)))
    names = set()

    def is_torchs(node):
        match node:
            case ast.Name(id=name):
                return name in names
            case ast.Subscript(value=ast.Attribute(attr="modules"), slice=ast.Constant(value=key)):
                return key.partition(".")[0] == "torch"
            case ast.Attribute(value=owner) | ast.Subscript(value=owner):
                return is_torchs(owner)
            case ast.Call(func=ast.Name(id="type" | "vars" | "getattr"), args=[owner, *_]):
                return is_torchs(owner)
        return False

    for node in nodes:
        match node:
            case ast.Import(names=imported):
                names |= {
                    one.asname or "torch" for one in imported if one.name.split(".")[0] == "torch"
                }
            case ast.ImportFrom(module=str(module)) if module.split(".")[0] == "torch":
                names |= {one.asname or one.name for one in node.names}
    for node in nodes:
        match node:
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
                pairs = zip(targets, values, strict=False)
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target, _, value):
                pairs = [(target, value)]
            case _:
                continue
        names |= {one.id for one, value in pairs if isinstance(one, ast.Name) and is_torchs(value)}

    def writes(node):
        match node:
            case ast.Attribute() | ast.Subscript():
                return not isinstance(node.ctx, ast.Load) and is_torchs(node.value)
            case ast.Call(func=ast.Name(id="setattr" | "delattr"), args=[owner, *_]):
                return is_torchs(owner)
            case ast.Call(func=ast.Attribute(attr="Library" | "register_backend", value=owner)):
                return is_torchs(owner)
            case ast.Call(func=ast.Attribute(attr=method, value=owner)) if method in MUTATORS:
                return is_torchs(owner) and not isinstance(owner, ast.Name)  # not torch.add()
        return False

    return sorted({node.lineno for node in nodes if writes(node)})


@pytest.mark.parametrize(
    "source",
    [
        "import torch; torch.cuda.init = None",
        "import torch.distributed as dist; x, dist.barrier = 1, None",
        "from torch import nn; del nn.Module.__call__",
        "import torch; C = torch._C; setattr(C, name, None)",
        "import torch; type(torch.ops).load_library = None",
        "import torch; torch.cuda._queued_calls[:] = []",
        "import torch; vars(torch.cuda).update(init=None)",
        "import torch; torch.library.Library('aten', 'IMPL')",
        "import sys; table = sys.modules['torch.distributed.rendezvous'].table; table['env'] = 1",
    ],
)
def test_the_search_finds_a_planted_patch(source):
    assert writes_into_torch(source) == [1]


def test_nothing_patches_torch_outside_the_registry():
    # The probes are users of a real GPU, and choose settings such as allow_tf32.
    exempt = ("torch_compat/registry.py", "gpu/probes/")
    found = {
        file: lines
        for file, text in SOURCES.items()
        if not file.startswith(exempt) and (lines := writes_into_torch(text))
    }
    assert found == {}


@pytest.fixture
def subject(monkeypatch):
    """`torch.subject`, with an empty registry that tells the job nothing."""
    monkeypatch.setattr(registry, "_groups", [])
    monkeypatch.setattr(registry, "_notices", set())
    monkeypatch.setattr(registry, "post_notices", lambda: None)
    monkeypatch.setattr(registry, "RELEASE", (2, 14))
    monkeypatch.setattr(torch, "subject", SimpleNamespace(one=abs, other=abs), raising=False)
    return torch.subject


def test_a_wrapper_gets_what_was_given_and_the_original(subject):
    patches = registry.Patches("why")
    patches.wrap("torch.subject.one", also="torch.subject.other")(lambda by, one, x: by * one(x))
    assert subject.one is abs
    patches.apply(10)
    assert (subject.one(-2), subject.one.__name__) == (20, "abs")
    assert subject.other is subject.one
    assert (registry.misfits(), registry._notices) == ([], set())


def test_a_misfit_is_left_out_and_the_rest_is_applied(subject):
    patches = registry.Patches("why")
    patches.replace("torch.subject.gone", 1)
    patches.replace("torch.no_module.name", 1, reason="its own reason")
    patches.add("torch.no_module.added", 1)
    patches.kernel("no_such_op")(abs)
    patches.replace("torch.subject.one", 1)
    patches.apply()
    assert vars(subject) == {"one": 1, "other": abs}
    assert registry._notices == {registry.MISFIT_NOTICE}
    assert registry.misfits() == [
        "torch.subject.gone is missing (why)",
        "torch.no_module.name is missing (its own reason)",
        "torch.no_module.added is missing (why)",
        "aten::no_such_op is missing (why)",
    ]


@pytest.mark.parametrize(
    ("releases", "counts"),
    [
        ({"since": (2, 14)}, True),
        ({"since": (2, 15)}, False),
        ({"until": (2, 14)}, True),
        ({"until": (2, 13)}, False),
    ],
)
def test_a_patch_counts_only_for_its_releases(subject, releases, counts):
    patches = registry.Patches("why")
    patches.replace("torch.subject.one", 1, **releases)
    patches.replace("torch.subject.gone", 1, **releases)
    patches.apply()
    assert (subject.one == 1, len(registry.misfits())) == (counts, counts)


def test_an_addition_must_be_named_in_torchs_source(subject, monkeypatch):
    patches = registry.Patches("why")
    patches.add("torch.subject._cuda_init", 1)
    patches.add("torch.subject._cuda_ini", 2)
    patches.apply()
    assert (subject._cuda_init, subject._cuda_ini, registry._notices) == (1, 2, set())
    assert registry.misfits() == [
        "torch.subject._cuda_ini is not named in torch/_C/__init__.pyi (why)"
    ]
    monkeypatch.setattr(registry, "RELEASE", (2, 99))
    patches.apply()
    assert registry._notices == {registry.MISFIT_NOTICE}
