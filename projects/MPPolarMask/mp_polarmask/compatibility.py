"""Lets Detectron2 and fvcore be imported with a PyTorch that has removed TorchScript's compiler."""

import torch


def install_jit_script_shim() -> None:
    """Define a missing `torch.jit.script` as the identity, so that its argument runs eagerly.

    Both libraries call it on import, so this must run before the first import of either.
    """
    vars(torch.jit).setdefault("script", lambda function: function)
