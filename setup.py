"""Adds the start-up files to the build. The metadata is in pyproject.toml."""

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithHook(build_py):
    """Places the discovery hook in site-packages itself; editable installs drop `data_files`."""

    def run(self) -> None:
        super().run()
        destination = self.build_lib
        if self.editable_mode:
            destination = self.get_finalized_command("install").install_lib
        self.mkpath(destination)
        for name in ("_nnunet_gmln_hook.py", "nnunet_gmln.pth", "nnunet_gmln.start"):
            self.copy_file(name, destination)


setup(cmdclass={"build_py": BuildWithHook})
