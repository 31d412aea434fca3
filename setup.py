"""Lists the packages, which pyproject.toml cannot do through the `models` and `configs` links."""

from setuptools import find_namespace_packages, setup

setup(packages=find_namespace_packages(include=["ds_train", "ds_train.*"], exclude=["*.__pycache__"]))
