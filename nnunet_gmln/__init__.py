"""GMLN-BTS and HMNet for nnU-Net v2."""


def register() -> None:
    """Lets nnU-Net find our trainers in a process where the start-up hook did not run."""
    from _nnunet_gmln_hook import install

    install()
