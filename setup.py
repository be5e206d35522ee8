import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.+)"', (ROOT / "accel/__init__.py").read_text("utf-8"))[0]
# Nearly every project has such folders, so they install only inside the package accel.
NESTED = ("models", "launchers")

setup(
    name="accel-hal",
    version=VERSION,
    description="One PyTorch codebase that trains on NVIDIA CUDA, Huawei Ascend NPU and CPU",
    long_description=(ROOT / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.10",
    packages=[
        *find_packages(include=["accel", "accel.*"], exclude=[f"accel.{name}*" for name in NESTED]),
        *(f"accel.{name}" for name in find_packages(include=[f"{name}*" for name in NESTED])),
    ],
    # Where git made the links in accel/, they are used, so that an editable install is one plain folder.
    package_dir={f"accel.{name}": name for name in NESTED if not (ROOT / "accel" / name).is_dir()},
    package_data={"": ["py.typed", "*.cpp", "*.json", "native/*.cpp", "native/*.h", "child_process/*.py"]},
    install_requires=[
        "torch>=2.7.1",
        "filelock",
        "huggingface_hub",
        "jinja2>=3.1.6",  # Earlier sandboxes, in which chat templates run, have known ways out.
        "matplotlib",
        "numpy>=1.24",
        "packaging",
        "psutil",
        "pyyaml",
        "safetensors",
        "tokenizers>=0.21,<1",  # 1.0 has another API, and Transformers does not take it either.
        "tomli; python_version < '3.11'",
        "tqdm",
        "typing_extensions",
    ],
    extras_require={
        "benchmarks": ["accel-hal[deepspeed,transformers]", "accelerate", "timm"],
        "deepspeed": ["deepspeed>=0.20,<0.21", "ninja"],
        "lora": ["peft>=0.15"],
        "npu": ["torch-npu"],
        "parquet": ["pyarrow>=15"],
        "tensorboard": ["tensorboard"],
        "transformers": ["transformers"],
        "wandb": ["wandb>=0.32"],
        "zstd": ["backports.zstd; python_version < '3.14'"],
        "dev": [
            "accel-hal[deepspeed,tensorboard,transformers,wandb]",
            "accel-hal[lora,parquet,zstd]",
            "accelerate",
            "datasets",
            "hypothesis",
            "lightning",
            "mkdocs>=1.6,<2",
            "mkdocstrings-python",
            "markdown-it-py",
            "mypy",
            "peft",
            "pytest",
            "pytest-timeout",
            "pytest-xdist",
            "ruff",
            "setuptools",
            "types-psutil",
            "types-PyYAML",
            "types-tqdm",
            "wheel",
        ],
    },
    entry_points={
        "console_scripts": ["accel = accel.launchers.cli:main"],
        # Named after its module, so that `-p accel.testing.plugin` loads it once, installed or not.
        "pytest11": ["accel.testing.plugin = accel.testing.plugin"],
    },
)
