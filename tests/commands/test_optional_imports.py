"""Which imports of flash_attn and Apex get a stand-in."""

import pytest


@pytest.mark.parametrize("name", ["flash_attn", "apex"])
def test_a_missing_package_appears_only_for_an_import_without_a_fallback(shell, name):
    body = f"""
        import importlib

        def load():
            import {name}

        try:
            import {name}
        except ImportError:
            pass
        try:
            importlib.import_module("{name}")
        except Exception:
            pass
        try:
            load()
        except (OSError, ModuleNotFoundError):
            pass
        assert "{name}" not in sys.modules

        def forget():
            assert "{name}" in sys.modules
            for module in [one for one in sys.modules if one.startswith("{name}")]:
                del sys.modules[module]

        try:
            load()
        except ImportError as error:
            raise RuntimeError("it is needed") from error
        except Exception:
            pass
        forget()
        try:
            import a_package_that_is_missing
        except ImportError:
            import {name}
        forget()
        exec("import {name}")
        forget()
        importlib.import_module("{name}")
        forget()
    """
    shell.run(1, body).clean()


def test_an_installed_flash_attn_keeps_all_but_the_functions_of_the_stand_in(shell):
    files = {
        "__init__": "from flash_attn.flash_attn_interface import flash_attn_func",
        "flash_attn_interface": "flash_attn_func = _flash_attn_forward = 'theirs'",
        "layers/rotary": "apply_rotary_emb = RotaryEmbedding = 'theirs'",
        "losses/cross_entropy": "CrossEntropyLoss = 'theirs'",
    }
    for name, text in files.items():
        path = shell.folder / f"flash_attn/{name}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    body = """
        from flash_attn import flash_attn_func
        from flash_attn.flash_attn_interface import _flash_attn_forward
        from flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb
        from flash_attn.losses.cross_entropy import CrossEntropyLoss

        assert _flash_attn_forward == RotaryEmbedding == CrossEntropyLoss == "theirs"
        assert apply_rotary_emb.__module__.startswith("manyrank.")
        x = torch.ones(1, 4, 2, 8, device="cuda").half()
        assert torch.equal(flash_attn_func(x, x, x), x)
    """
    shell.run(1, body).clean()
