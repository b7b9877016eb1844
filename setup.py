"""Ships csrc/ inside the package, since kernels are compiled where they run."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["aiter_like*"]), "aiter_like.csrc"],
    py_modules=["aiter_like_vllm"],
    package_dir={"aiter_like.csrc": "csrc"},
    package_data={
        "aiter_like": ["py.typed"],
        "aiter_like.csrc": ["**/*"],
        "aiter_like.testing.attention": ["*.npz"],
    },
    include_package_data=False,
)
