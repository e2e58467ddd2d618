"""Maps the source folders to packages. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import find_packages, setup

PROJECTS = [
    "detection",
    "diffusion",
    "hsivi",
    "knn",
    "language",
    "segmentation",
    "self_supervised",
    "template",
    "video",
]

packages = find_packages(include=["toolkit", "toolkit.*"])
folders = {"toolkit": "toolkit"}
# In the checkout, the recipes and the project template are outside the packages. A build puts them
# inside, so that an installed toolkit can find them.
data_folders = {"toolkit.configs": "configs", "toolkit.template": "projects/template"}
for project in PROJECTS:
    package = f"toolkit_{project}"
    packages += find_packages(f"projects/{project}", include=[package, f"{package}.*"])
    folders[package] = f"projects/{project}/{package}"
    data_folders[f"{package}.configs"] = f"projects/{project}/configs"

setup(
    packages=[*packages, *data_folders],
    package_dir=folders | data_folders,
    package_data={
        "toolkit": ["py.typed"],
        "toolkit.config": ["*.yaml"],
        "toolkit.modeling.cpu_kernels": ["*.cpp", "*.h"],
        "toolkit.data": [
            str(path.relative_to("toolkit/data"))
            for path in Path("toolkit/data").rglob("*")
            if path.is_file() and path.suffix not in (".py", ".pyc")
        ],
        **{name: ["**/*.yaml"] for name in data_folders},
        "toolkit.template": ["README.md", "pyproject.toml", "**/*.py", "**/*.yaml"],
    },
)
